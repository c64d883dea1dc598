#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/token.h"

namespace kamerton::cli {

/// Writes log-probabilities, with a denominator summed here in double precision: a device's own
/// rounding of it would bias a small divergence.
void log_softmax(std::span<const float> logits, std::span<float> log_probabilities);

/// A running mean.
class Mean {
 public:
  void add(double sample);

  [[nodiscard]] double value() const { return mean_; }
  [[nodiscard]] double standard_error() const;

 private:
  double count_ = 0;
  double mean_ = 0;
  double squared_deviations_ = 0;
};

/// How well a model predicts a text and, given a base's predictions, how closely it follows them.
class Scores {
 public:
  void add(std::span<const float> log_probabilities, Token actual);
  void compare(std::span<const float> log_probabilities, std::span<const float> base, Token actual);

  [[nodiscard]] double perplexity() const;
  /// Lines labelled as llama-perplexity labels them, so that one script reads both.
  [[nodiscard]] std::string summary() const;

 private:
  Mean loss_;
  Mean base_loss_;
  Mean divergence_;
  Mean same_top_;
  std::vector<double> divergences_;
};

}  // namespace kamerton::cli
