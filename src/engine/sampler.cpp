#include "engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"

namespace kamerton {
namespace {

int window_length(const SamplingOptions& options, int context) {
  if (options.repeat_penalty == 1 && options.presence_penalty == 0 &&
      options.frequency_penalty == 0) {
    return 0;
  }
  return options.penalty_window < 0 ? context : std::min(options.penalty_window, context);
}

int effective_top_k(const SamplingOptions& options, int vocabulary) {
  if (options.temperature <= 0) {
    return 1;
  }
  return options.top_k <= 0 ? vocabulary : std::min(options.top_k, vocabulary);
}

bool better(const Candidate& left, const Candidate& right) {
  return left.logit != right.logit ? left.logit > right.logit : left.token < right.token;
}

}  // namespace

int SamplingOptions::max_adjustments(int context) const {
  return window_length(*this, context) + static_cast<int>(biases.size());
}

void check_finite(const Prediction& prediction) {
  if (!std::isfinite(prediction.log_denominator) || prediction.candidates.empty()) {
    throw DeviceError(
        "the model's logits are not finite, or rule out every token; if that also happens with "
        "-dev reference, the file is damaged: download it again");
  }
}

Sampler::Sampler(SamplingOptions options, int vocabulary, int context)
    : options_(std::move(options)),
      top_k_(effective_top_k(options_, vocabulary)),
      window_(window_length(options_, context)),
      random_(options_.seed ? *options_.seed : std::random_device()()) {
  for (const LogitBias& bias : options_.biases) {
    if (bias.token < 0 || bias.token >= vocabulary) {
      throw ArgumentError("a logit bias names token {}, outside the model's vocabulary of {}",
                          bias.token, vocabulary);
    }
  }
  recent_.reserve(window_);
  adjustments_.reserve(options_.max_adjustments(context));
  candidates_.reserve(needs_all_logits() ? vocabulary : top_k_);
  weights_.reserve(top_k_);
}

Selection Sampler::selection(std::span<const Token> history, std::span<const Token> pending) {
  adjustments_.clear();
  add_penalties(history, pending);
  for (const auto& [token, bias] : options_.biases) {
    auto place = std::ranges::lower_bound(adjustments_, token, {}, &LogitAdjustment::token);
    if (place == adjustments_.end() || place->token != token) {
      place = adjustments_.insert(place, {.token = token});
    }
    place->bias += bias;
  }
  return {.candidates = needs_all_logits() ? 1 : top_k_,
          .logits_from = needs_all_logits() ? std::optional<Token>(0) : std::nullopt,
          .adjustments = adjustments_};
}

Token Sampler::sample(const Prediction& prediction) {
  check_finite(prediction);
  const Candidate best = prediction.candidates.front();
  if (top_k_ == 1) {
    candidates_.assign(1, {.token = best.token});
    return best.token;
  }
  const float lowest_logit = options_.min_p > 0 ? best.logit + std::log(options_.min_p)
                                                : std::numeric_limits<float>::lowest();
  const double log_denominator = apply_top_k(prediction, std::min(lowest_logit, best.logit));

  // Top-p and min-p each keep a run of the best candidates, and at least one.
  std::size_t kept = 1;
  double mass = std::exp(best.logit - log_denominator);
  while (kept < candidates_.size() && candidates_[kept].logit >= lowest_logit &&
         (options_.top_p >= 1 || mass < options_.top_p)) {
    mass += std::exp(candidates_[kept].logit - log_denominator);
    ++kept;
  }
  candidates_.resize(kept);
  return draw();
}

Prediction Sampler::distribution() const {
  return {.candidates = candidates_,
          .log_denominator = static_cast<float>(std::log(total_weight_))};
}

bool Sampler::needs_all_logits() const {
  return top_k_ > max_candidates;
}

void Sampler::add_penalties(std::span<const Token> history, std::span<const Token> pending) {
  recent_.clear();
  for (const std::span<const Token> part : {pending, history}) {
    const auto latest = part.last(std::min(part.size(), window_ - recent_.size()));
    recent_.insert(recent_.end(), latest.begin(), latest.end());
  }
  std::ranges::sort(recent_);
  for (const Token token : recent_) {
    if (adjustments_.empty() || adjustments_.back().token != token) {
      adjustments_.push_back({.token = token,
                              .repeat_penalty = options_.repeat_penalty,
                              .penalty = options_.presence_penalty});
    }
    adjustments_.back().penalty += options_.frequency_penalty;
  }
}

double Sampler::apply_top_k(const Prediction& prediction, float lowest_logit) {
  if (needs_all_logits()) {
    // With top-k off the denominator is known, so tokens that min-p drops need not be sorted.
    const bool keeps_all = top_k_ == std::ssize(prediction.logits);
    const float threshold = keeps_all ? lowest_logit : std::numeric_limits<float>::lowest();
    candidates_.clear();
    for (Token token = 0; token < std::ssize(prediction.logits); ++token) {
      if (prediction.logits[token] >= threshold) {
        candidates_.push_back({.token = token, .logit = prediction.logits[token]});
      }
    }
    if (std::ssize(candidates_) > top_k_) {
      std::ranges::nth_element(candidates_, candidates_.begin() + top_k_, better);
      candidates_.resize(top_k_);
    }
    std::ranges::sort(candidates_, better);
    if (keeps_all) {
      return prediction.log_denominator;
    }
  } else {
    // The caller may have asked for more, to report their probabilities.
    const auto kept =
        prediction.candidates.first(std::min<std::size_t>(top_k_, prediction.candidates.size()));
    candidates_.assign(kept.begin(), kept.end());
  }
  const float best = candidates_.front().logit;
  double sum = 0;
  for (const Candidate& candidate : candidates_) {
    sum += std::exp(candidate.logit - best);
  }
  return best + std::log(sum);
}

Token Sampler::draw() {
  const float best = candidates_.front().logit;
  weights_.clear();
  total_weight_ = 0;
  for (Candidate& candidate : candidates_) {
    candidate.logit = (candidate.logit - best) / options_.temperature;
    weights_.push_back(std::exp(candidate.logit));
    total_weight_ += weights_.back();
  }
  double remaining = total_weight_ * std::uniform_real_distribution<double>()(random_);
  std::size_t index = 0;
  while (index + 1 < candidates_.size() && remaining >= weights_[index]) {
    remaining -= weights_[index];
    ++index;
  }
  return candidates_[index].token;
}

}  // namespace kamerton
