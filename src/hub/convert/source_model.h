#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "formats/gguf/metadata.h"
#include "formats/tensor.h"

namespace kamerton::hub {

/// A tensor under its GGUF name, with its bytes as the input has them.
struct SourceTensor {
  Tensor tensor;
  /// If not 0, each run of so many rows is a head whose RoPE pairs lie half a head apart, and the
  /// output must have them side by side.
  std::int64_t rotary_head_rows = 0;

  /// The input's row that becomes row `index` of the output.
  [[nodiscard]] std::int64_t source_row(std::int64_t index) const {
    if (rotary_head_rows == 0) {
      return index;
    }
    const std::int64_t within = index % rotary_head_rows;
    return index - within + within / 2 + within % 2 * (rotary_head_rows / 2);
  }
};

/// A model in GGUF's terms, before a file type is chosen.
struct SourceModel {
  Metadata metadata;
  std::vector<SourceTensor> tensors;
};

/// Reads a folder that `transformers` saved.
SourceModel read_checkpoint(const std::filesystem::path& folder);

}  // namespace kamerton::hub
