#pragma once

#include "backends/conformance/data.h"
#include "backends/conformance/suite.h"

/// Small whole models with random weights.
namespace kamerton::conformance {

inline constexpr int model_vocabulary = 515;

/// What precedes a hybrid model's last layer.
enum class Layers {
  convolving,   ///< DeltaNet and ShortConv.
  latent,       ///< LatentAttention, and experts that are chosen by groups.
  state_space,  ///< Mamba 2 and Mamba 1, and experts with no gate.
  streams,      ///< Indexed attention and experts, on a residual of several streams.
};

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
  Layers layers = Layers::convolving;
  bool published = false;  ///< Those layers' heads have the sizes of a real model's.
  bool ngrams = false;     ///< A hybrid starts with an Ngram op.
  int span_budget = 128;   ///< While it covers the context, rounding cannot change what is seen.
};

Program make_model(const ModelShape& shape, Random& random);

}  // namespace kamerton::conformance
