#pragma once

#include <filesystem>
#include <string_view>

#include "hub/convert/source_model.h"

/// The parts of an LFM2-Audio checkpoint beside its language model, in the forms that Liquid
/// publishes them in. They throw as `read_checkpoint` does.
namespace kamerton::hub {

/// The folder in a checkpoint that holds its detokenizer. The first LFM2-Audio has none.
inline constexpr std::string_view detokenizer_folder = "audio_detokenizer";

/// By the folder's config.json.
bool has_audio_encoder(const std::filesystem::path& folder);
/// Whether it has that, and a detokenizer.
bool has_voice(const std::filesystem::path& folder);

SourceModel read_audio_encoder(const std::filesystem::path& folder);
SourceModel read_vocoder(const std::filesystem::path& folder);
SourceModel read_detokenizer(const std::filesystem::path& folder);

}  // namespace kamerton::hub
