#include "cli/perplexity/scores.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace kamerton::cli {
namespace {

/// A base file clips what is less likely than this, so the divergence leaves those tokens out.
constexpr float lowest_counted = -16;

std::ptrdiff_t top_token(std::span<const float> values) {
  return std::ranges::max_element(values) - values.begin();
}

double quantile(std::span<const double> sorted, double fraction) {
  const double place = fraction * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<std::size_t>(place);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)],
                   place - static_cast<double>(below));
}

}  // namespace

void log_softmax(std::span<const float> logits, std::span<float> log_probabilities) {
  const float highest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) {
    sum += std::exp(logit - highest);
  }
  const double log_denominator = highest + std::log(sum);
  std::ranges::transform(logits, log_probabilities.begin(),
                         [&](float logit) { return static_cast<float>(logit - log_denominator); });
}

void Mean::add(double sample) {
  const double deviation = sample - mean_;
  mean_ += deviation / ++count_;
  squared_deviations_ += deviation * (sample - mean_);
}

double Mean::standard_error() const {
  return count_ > 1 ? std::sqrt(squared_deviations_ / count_ / (count_ - 1)) : 0;
}

void Scores::add(std::span<const float> log_probabilities, Token actual) {
  loss_.add(-log_probabilities[actual]);
}

void Scores::compare(std::span<const float> log_probabilities, std::span<const float> base,
                     Token actual) {
  double divergence = 0;
  for (std::size_t token = 0; token < base.size(); ++token) {
    if (base[token] > lowest_counted) {
      divergence += std::exp(base[token]) * (base[token] - log_probabilities[token]);
    }
  }
  base_loss_.add(-base[actual]);
  divergence_.add(divergence);
  divergences_.push_back(divergence);
  same_top_.add(top_token(log_probabilities) == top_token(base) ? 100 : 0);
}

double Scores::perplexity() const {
  return std::exp(loss_.value());
}

std::string Scores::summary() const {
  std::string lines = fmt::format("Final estimate: PPL = {:.4f} +/- {:.5f}\n", perplexity(),
                                  perplexity() * loss_.standard_error());
  if (divergences_.empty()) {
    return lines;
  }
  std::vector<double> sorted = divergences_;
  std::ranges::sort(sorted);
  lines += fmt::format("Mean PPL(base): {:.4f}\n", std::exp(base_loss_.value()));
  lines += fmt::format("Mean    KLD: {:10.6f} ± {:10.6f}\n", divergence_.value(),
                       divergence_.standard_error());
  lines += fmt::format("Maximum KLD: {:10.6f}\n", sorted.back());
  lines += fmt::format("99.0%   KLD: {:10.6f}\n", quantile(sorted, 0.99));
  lines += fmt::format("Median  KLD: {:10.6f}\n", quantile(sorted, 0.5));
  return lines + fmt::format("Same top p: {:6.3f} ± {:5.3f} %\n", same_top_.value(),
                             same_top_.standard_error());
}

}  // namespace kamerton::cli
