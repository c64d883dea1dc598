#pragma once

#include <vector>

/// What several kinds of op are made of.
namespace kamerton {

/// An index into Program::activations. An activation holds one row of floats per batch row.
using ActivationId = int;

/// x / sqrt(mean(x^2) + epsilon) * weight.
struct RmsNorm {
  std::vector<float> weight;
  float epsilon = 0;
};

enum class Nonlinearity {
  silu,
  gelu,  ///< The tanh form.
  gelu_erf,
  squared_relu,
};

/// Consecutive columns of an activation, as many as their user needs.
struct Columns {
  ActivationId activation = 0;
  int first = 0;
};

}  // namespace kamerton
