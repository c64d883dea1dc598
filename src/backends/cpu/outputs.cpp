#include "backends/cpu/outputs.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "base/error.h"

namespace kamerton::cpu {
namespace {

constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

class KeepOutputsOperation final : public Operation {
 public:
  explicit KeepOutputsOperation(const KeepOutputsOp& op) : op_(op) {}

  void run(const Context& context) override {
    for (const ActivationId id : op_.activations) {
      const Rows rows = context.activations[id];
      int kept = 0;
      for (const OutputRequest& output : context.batch.outputs) {
        if (output.row != kept) {
          std::copy_n(rows[output.row], rows.width, rows[kept]);
        }
        ++kept;
      }
    }
  }

 private:
  const KeepOutputsOp& op_;
};

void apply_adjustments(std::span<const LogitAdjustment> adjustments, std::span<float> logits) {
  for (const LogitAdjustment& adjustment : adjustments) {
    KAMERTON_ASSERT(adjustment.token >= 0 && adjustment.token < std::ssize(logits));
    float& logit = logits[adjustment.token];
    logit += adjustment.bias;
    logit = logit > 0 ? logit / adjustment.repeat_penalty : logit * adjustment.repeat_penalty;
    logit -= adjustment.penalty;
  }
}

void apply_mask(std::span<const std::uint32_t> allowed, std::span<float> logits) {
  constexpr std::size_t word_bits = 32;
  KAMERTON_ASSERT(allowed.size() * word_bits >= logits.size());
  for (std::size_t first = 0; first < logits.size(); first += word_bits) {
    const std::span<float> part = logits.subspan(first, std::min(word_bits, logits.size() - first));
    const std::uint32_t word = allowed[first / word_bits];
    if (word == 0) {
      std::ranges::fill(part, minus_infinity);
      continue;
    }
    for (std::uint32_t banned = ~word; banned != 0; banned &= banned - 1) {
      if (const std::size_t bit = std::countr_zero(banned); bit < part.size()) {
        part[bit] = minus_infinity;
      }
    }
  }
}

/// Fills `best` as far as there are possible tokens, and returns that part of it. It is a heap with
/// the worst on top, which nearly every stretch of logits fails to beat.
std::span<Candidate> find_best(const Kernels& kernels, std::span<const float> logits,
                               std::span<Candidate> best) {
  const auto better = [](const Candidate& left, const Candidate& right) {
    return left.logit > right.logit || (left.logit == right.logit && left.token < right.token);
  };
  const auto count = static_cast<int>(logits.size());
  auto end = best.begin();
  float threshold = minus_infinity;
  for (Token token = 0;; ++token) {
    token += kernels.find_above(logits.data() + token, count - token, threshold);
    if (token == count) {
      break;
    }
    if (end == best.end()) {
      std::pop_heap(best.begin(), end--, better);
    }
    *end++ = {token, logits[token]};
    std::push_heap(best.begin(), end, better);
    if (end == best.end()) {
      threshold = best.front().logit;
    }
  }
  std::sort_heap(best.begin(), end, better);
  return {best.begin(), end};
}

class SelectOperation final : public Operation {
 public:
  SelectOperation(const SelectOp& op, const Settings& settings,
                  std::vector<Prediction>& predictions)
      : op_(op),
        kernels_(settings.kernels),
        candidates_(settings.limits.outputs),
        predictions_(predictions) {
    predictions_.reserve(settings.limits.outputs);
  }

  void run(const Context& context) override {
    predictions_.resize(context.rows);
    const Rows rows = context.activations[op_.logits];
    context.for_each(context.rows, [&](int row, std::byte* /*scratch*/) {
      const Selection& selection = context.batch.outputs[row].selection;
      KAMERTON_ASSERT(selection.candidates >= 1 && selection.candidates <= max_candidates);
      const std::span logits(rows[row], rows.width);
      if (const float cap = op_.soft_cap; cap != 0) {
        for (float& logit : logits) {
          logit = cap * std::tanh(logit / cap);
        }
      }
      apply_adjustments(selection.adjustments, logits);
      if (!selection.allowed.empty()) {
        apply_mask(selection.allowed, logits);
      }
      const std::span best = std::span(candidates_[row]).first(selection.candidates);
      predictions_[row] = {.candidates = find_best(kernels_, logits, best),
                           .log_denominator = kernels_.log_sum_exp(logits.data(), rows.width),
                           .logits = logits.subspan(selection.logits_from.value_or(rows.width))};
    });
  }

 private:
  const SelectOp& op_;
  const Kernels& kernels_;
  std::vector<std::array<Candidate, max_candidates>> candidates_;
  std::vector<Prediction>& predictions_;
};

}  // namespace

std::unique_ptr<Operation> make_keep_outputs(const KeepOutputsOp& op) {
  return std::make_unique<KeepOutputsOperation>(op);
}

std::unique_ptr<Operation> make_select(const SelectOp& op, const Settings& settings,
                                       std::vector<Prediction>& predictions) {
  return std::make_unique<SelectOperation>(op, settings, predictions);
}

}  // namespace kamerton::cpu
