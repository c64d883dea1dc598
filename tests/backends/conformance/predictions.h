#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "program/batch.h"

namespace kamerton::conformance {

/// A Prediction that outlives its stage's next call.
struct SavedPrediction {
  std::vector<Candidate> candidates;
  float log_denominator = 0;
  std::vector<float> logits;
};

std::vector<SavedPrediction> save(std::span<const Prediction> predictions);

/// Throws Mismatch unless the candidates and logits are the same, and the denominators are within
/// `tolerance` or both not finite.
void expect_predictions(std::string_view what, std::span<const SavedPrediction> actual,
                        std::span<const SavedPrediction> expected, float tolerance);

}  // namespace kamerton::conformance
