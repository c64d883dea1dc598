#include "backends/conformance/predictions.h"

#include <cmath>

#include "backends/conformance/compare.h"
#include "backends/conformance/suite.h"

namespace kamerton::conformance {
namespace {

void expect_prediction(std::string_view what, const SavedPrediction& actual,
                       const SavedPrediction& expected, float tolerance) {
  expect_equal(fmt::format("{} logits", what), actual.logits, expected.logits,
               static_cast<int>(expected.logits.size()));
  if (actual.candidates.size() != expected.candidates.size()) {
    throw Mismatch("{}: {} candidates, want {}", what, actual.candidates.size(),
                   expected.candidates.size());
  }
  for (std::size_t rank = 0; rank < actual.candidates.size(); ++rank) {
    const Candidate& got = actual.candidates[rank];
    const Candidate& want = expected.candidates[rank];
    if (got.token != want.token || got.logit != want.logit) {
      throw Mismatch("{}: candidate {} of {} is {} at {}, want {} at {}", what, rank,
                     actual.candidates.size(), got.token, got.logit, want.token, want.logit);
    }
  }
  const bool agrees = std::isfinite(expected.log_denominator)
                          ? std::abs(actual.log_denominator - expected.log_denominator) <= tolerance
                          : !std::isfinite(actual.log_denominator);
  if (!agrees) {
    throw Mismatch("{}: log_denominator is {}, want {}", what, actual.log_denominator,
                   expected.log_denominator);
  }
}

}  // namespace

std::vector<SavedPrediction> save(std::span<const Prediction> predictions) {
  std::vector<SavedPrediction> saved;
  for (const auto& [candidates, log_denominator, logits] : predictions) {
    saved.push_back(
        {{candidates.begin(), candidates.end()}, log_denominator, {logits.begin(), logits.end()}});
  }
  return saved;
}

void expect_predictions(std::string_view what, std::span<const SavedPrediction> actual,
                        std::span<const SavedPrediction> expected, float tolerance) {
  if (actual.size() != expected.size()) {
    throw Mismatch("{}: {} predictions, want {}", what, actual.size(), expected.size());
  }
  for (std::size_t index = 0; index < actual.size(); ++index) {
    expect_prediction(fmt::format("{}, output {} of {}", what, index, actual.size()), actual[index],
                      expected[index], tolerance);
  }
}

}  // namespace kamerton::conformance
