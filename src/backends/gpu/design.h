#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "backends/gpu/matrix.h"

namespace kamerton::gpu {

/// A product's kernel, before it is compiled.
struct Design {
  Recipe recipe;
  const char* function = nullptr;
  int group_rows = 0;
  int group_tokens = 0;
  bool reads_image = false;
  /// Of `round_rows`, if the kernel takes its input from that.
  std::optional<Recipe> rounder;
  bool reads_rounded_image = false;
  /// For a variant: what a warning calls it.
  std::string name;
};

/// kernels/product.cl and what precedes it, then `files`.
Recipe product_recipe(WeightFormat format, const Settings& settings,
                      std::initializer_list<std::string_view> files);

/// The same, for a product of a few vectors, whose work-group takes a panel in slices.
Design vector_design(WeightFormat format, const Settings& settings, int tokens, int slices,
                     std::initializer_list<std::string_view> files, const char* function);

}  // namespace kamerton::gpu
