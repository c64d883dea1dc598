#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "formats/gguf/metadata.h"
#include "formats/tensor.h"

namespace kamerton::hub {

/// For each index of the output, the input's index. Empty if they are the same.
using Order = std::vector<std::int64_t>;

inline std::vector<float> reordered(std::vector<float> values, const Order& order) {
  if (order.empty()) {
    return values;
  }
  std::vector<float> result(order.size());
  for (std::size_t index = 0; index < order.size(); ++index) {
    result[index] = values[order[index]];
  }
  return result;
}

/// A tensor under its GGUF name, with its bytes as the input has them.
struct SourceTensor {
  Tensor tensor;
  /// If there are any, the tensor has no bytes of its own: it is these matrices, stacked, which
  /// are equal but for a shorter last one. `row_order` may then leave some of their rows out.
  std::vector<Tensor> parts;
  Order row_order;
  Order column_order;
  bool transposed = false;  ///< The columns of the parts, which are floats, count as their rows.
};

/// A model in GGUF's terms, before a file type is chosen.
struct SourceModel {
  Metadata metadata;
  std::vector<SourceTensor> tensors;
  std::vector<std::string> notes;  ///< What the user should hear of, such as parts left out.
};

/// Raise it whenever a fix or a new tensor changes what a checkpoint converts to, so that cached
/// conversions are made again.
inline constexpr std::uint32_t converter_version = 6;

/// Throws if a config.json is that of a family, or of quantised weights, that cannot be converted.
void check_family(const std::filesystem::path& config);

/// Throws what `read_checkpoint` would for any cause that shows in a folder which lacks only its
/// weights, whose files have `weight_bytes` in all.
void check_checkpoint(const std::filesystem::path& folder, std::uint64_t weight_bytes);

/// Reads a folder that `transformers` saved.
SourceModel read_checkpoint(const std::filesystem::path& folder);

/// Reads its vision tower, as llama.cpp's `mmproj` files have it.
SourceModel read_projector(const std::filesystem::path& folder);

}  // namespace kamerton::hub
