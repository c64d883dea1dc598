#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "formats/tensor.h"

namespace kamerton {

constexpr std::string_view safetensors_name = "model.safetensors";
constexpr std::string_view safetensors_index_name = "model.safetensors.index.json";

/// Vectors of I64, by name.
using IntegerLists = std::map<std::string, std::vector<std::int64_t>, std::less<>>;

/// Maps a folder's model.safetensors, or else the shards that its index lists. Shapes come back
/// fastest dimension first, as everywhere in Kamerton. Throws FileError for a damaged file, and
/// UnsupportedError for a tensor that is not F32, F16 or BF16, unless `lists` can take it.
TensorSet read_safetensors(const std::filesystem::path& folder, IntegerLists* lists = nullptr);

/// The same for one file of any name.
TensorSet read_safetensors_file(const std::filesystem::path& path);

/// Only the names of those tensors, from the folder's index. Empty if it has none.
TensorSet list_safetensors(const std::filesystem::path& folder);

/// The files that an index lists, sorted. Each is a plain name in the index's own folder.
std::vector<std::string> safetensors_shard_names(const std::filesystem::path& index);

}  // namespace kamerton
