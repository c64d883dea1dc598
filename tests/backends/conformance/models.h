#pragma once

#include "backends/conformance/data.h"
#include "backends/conformance/suite.h"

/// Small whole models with random weights.
namespace kamerton::conformance {

inline constexpr int model_vocabulary = 515;

struct ModelShape {
  int width = 0;
  WeightFormat common = WeightFormat::f16;
  WeightFormat precise = WeightFormat::f16;  ///< For values, the down projection and the output.
  CacheFormats cache;
  bool tied = false;
  int threads = 0;
  bool hybrid = false;
  Size size = Size::full;
  int hidden_width = 0;  ///< 0 for twice the width.
  int window = 0;        ///< Of a dense model's first layer.
  int delta_width = 32;  ///< Of a hybrid's heads.
  bool carries = false;  ///< A hybrid also has a Carry op,
  bool recalls = false;  ///< and before it one with no input.
  bool adapted = false;  ///< For decode cases: each sequence uses two adapters in its own way.
  /// A hybrid model gets a long convolution, and layers that borrow a cache, with rare options.
  bool borrows = false;
};

Program make_model(const ModelShape& shape, Random& random);

}  // namespace kamerton::conformance
