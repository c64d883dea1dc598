#pragma once

#include <cstdint>
#include <filesystem>

#include "engine/cache/prompt_cache.h"
#include "service/options.h"

namespace kamerton {

/// Stands for a file by its size, its time of change and samples of the program's tensors.
std::uint64_t weights_key(const std::filesystem::path& file, const Program& program);

/// Stands for all that decides what a page or a state holds for the same tokens.
std::uint64_t cache_key(const Engine& engine, const ServiceOptions& options);

/// The prompt cache's settings for a loaded model. The disk tier's key covers a version of the
/// numerics, the file's size and time of change, samples of every matrix, overridden keys, the RoPE
/// settings and the cache formats. It leaves out the devices and the context size, which do not
/// change what a page means.
PromptCacheOptions cache_options(const Engine& engine, const ServiceOptions& options);

}  // namespace kamerton
