#pragma once

#include <algorithm>

#include "backends/cpu/operation.h"

namespace kamerton::cpu {

/// One format's product kernels, and the layout of their input, by the number of tokens.
class Products {
 public:
  Products(const Settings& settings, WeightFormat format)
      : settings_(&settings), usual_(settings.kernels.for_format(format).product), large_(usual_) {
    if (const auto find_large = settings.kernels.large_product;
        find_large != nullptr && find_large(format).multiply != nullptr) {
      large_ = find_large(format);
    }
  }

  /// How many tokens' worth of memory the input of `tokens` takes.
  [[nodiscard]] static int padded(const Settings& settings, int tokens) {
    return tokens >= settings.large_tokens ? round_up(tokens, token_padding) : tokens;
  }

  /// Enough for one token's input to either kernel.
  [[nodiscard]] std::size_t row_bytes(int columns) const {
    return std::max(usual_.span_bytes, large_.span_bytes) * divide_up(columns, span_columns);
  }

  [[nodiscard]] const ProductKernel& kernel(int tokens) const {
    return tokens >= settings_->large_tokens ? large_ : usual_;
  }

  /// The input of `tokens` in `memory`, from token `first` on.
  [[nodiscard]] PreparedInput input(std::byte* memory, int tokens, int first) const {
    const std::size_t span_bytes = kernel(tokens).span_bytes;
    return {memory + first * span_bytes, padded(*settings_, tokens) * span_bytes};
  }

 private:
  const Settings* settings_;
  ProductKernel usual_;
  ProductKernel large_;
};

}  // namespace kamerton::cpu
