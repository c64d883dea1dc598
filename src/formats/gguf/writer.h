#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "base/atomic_file.h"
#include "formats/gguf/metadata.h"
#include "formats/tensor.h"

namespace kamerton {

/// Writes a GGUF version 3 file as a stream, so a model need never be in memory. The file appears
/// only when `finish` succeeds.
class GgufWriter {
 public:
  /// Checks the free disk space and writes the header. Only the names, formats and shapes of
  /// `tensors` are used. The alignment is the one that `metadata` states, if any.
  GgufWriter(const std::filesystem::path& path, const Metadata& metadata,
             std::span<const Tensor> tensors);

  /// Takes the tensors' bytes, in order and without padding, cut into parts anywhere.
  void write(std::span<const std::byte> bytes);
  void finish();

 private:
  struct Layout {
    Layout(const Metadata& metadata, std::span<const Tensor> tensors);

    std::uint64_t alignment;
    std::string header;
    std::vector<std::uint64_t> tensor_bytes;
    std::uint64_t data_bytes = 0;
  };

  Layout layout_;
  AtomicFile file_;
  std::size_t tensor_ = 0;
  std::uint64_t written_ = 0;  ///< Of the current tensor.
};

/// Writes tensors whose bytes are all at hand.
void write_gguf(const std::filesystem::path& path, const Metadata& metadata,
                std::span<const Tensor> tensors);

}  // namespace kamerton
