#include "backends/reference/select.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton::reference {
namespace {

constexpr float impossible = -std::numeric_limits<float>::infinity();

void adjust(const Selection& selection, std::span<float> logits) {
  for (const auto& [token, bias, repeat_penalty, penalty] : selection.adjustments) {
    KAMERTON_ASSERT(token >= 0 && token < std::ssize(logits));
    double logit = static_cast<double>(logits[token]) + bias;
    logit = logit > 0 ? logit / repeat_penalty : logit * repeat_penalty;
    logits[token] = static_cast<float>(logit - penalty);
  }
  if (!selection.allowed.empty()) {
    KAMERTON_ASSERT(selection.allowed.size() >= divide_up(logits.size(), 32));
    for (std::size_t token = 0; token < logits.size(); ++token) {
      if (((selection.allowed[token / 32] >> (token % 32)) & 1U) == 0) {
        logits[token] = impossible;
      }
    }
  }
}

double log_sum_exp(std::span<const float> logits) {
  double largest = impossible;
  for (const double logit : logits) {
    largest = std::max(largest, logit);
  }
  double sum = 0;
  for (const double logit : logits) {
    sum += std::exp(logit - largest);
  }
  return largest + std::log(sum);
}

}  // namespace

void apply_soft_cap(double cap, std::span<float> logits) {
  if (cap != 0) {
    for (float& logit : logits) {
      logit = static_cast<float>(cap * std::tanh(logit / cap));
    }
  }
}

Prediction select(const Selection& selection, std::span<float> logits,
                  std::span<Candidate, max_candidates> room) {
  KAMERTON_ASSERT(selection.candidates >= 1 && selection.candidates <= max_candidates);
  adjust(selection, logits);

  std::vector<Candidate> possible;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] > impossible) {
      possible.push_back({token, logits[token]});
    }
  }
  const auto better = [](const Candidate& left, const Candidate& right) {
    return left.logit != right.logit ? left.logit > right.logit : left.token < right.token;
  };
  const auto end = std::partial_sort_copy(possible.begin(), possible.end(), room.begin(),
                                          room.begin() + selection.candidates, better);
  return {.candidates = {room.begin(), end},
          .log_denominator = static_cast<float>(log_sum_exp(logits)),
          .logits = logits.subspan(selection.logits_from.value_or(logits.size()))};
}

}  // namespace kamerton::reference
