#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "formats/gguf/metadata.h"
#include "formats/tensor.h"

namespace kamerton {

/// The value of `tokenizer.ggml.model` for tokens that are spelled as their own bytes.
inline constexpr std::string_view raw_tokens = "raw";

/// Whether a vocabulary has the size of one of Whisper's: English, multilingual, or large-v3's.
constexpr bool is_whisper_vocabulary(std::int64_t tokens) {
  return tokens >= 51864 && tokens <= 51866;
}

/// A memory-mapped model in whisper.cpp's container, under the keys and tensor names that a GGUF
/// file of the family "whisper" has. The tensors' bytes are not aligned.
struct WhisperBin {
  /// Whether the file starts as one does. False if it cannot be read.
  static bool recognizes(const std::filesystem::path& path);

  /// Throws FileError for a damaged file, and UnsupportedError for a tensor format that Kamerton
  /// does not run.
  static WhisperBin open(const std::filesystem::path& path);

  Metadata metadata;
  TensorSet tensors;
};

}  // namespace kamerton
