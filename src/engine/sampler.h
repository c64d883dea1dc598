#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <span>
#include <vector>

#include "program/batch.h"

namespace kamerton {

struct LogitBias {
  Token token = 0;
  float bias = 0;  ///< Minus infinity bans the token.
};

/// llama.cpp's settings and defaults. They apply in this order: biases, penalties, top-k, top-p,
/// min-p, temperature.
struct SamplingOptions {
  std::optional<std::uint32_t> seed;  ///< Unset means a random one.
  float temperature = 0.8F;           ///< 0 or less takes the best token.
  int top_k = 40;                     ///< 0 or less keeps every token.
  float top_p = 0.95F;
  float min_p = 0.05F;
  int penalty_window = 64;  ///< How many of the latest tokens are penalised; -1 means all.
  float repeat_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<LogitBias> biases;

  /// The most adjustments that one selection can hold, for a sequence of up to `context` tokens.
  [[nodiscard]] int max_adjustments(int context) const;
};

/// Throws DeviceError if the logits behind a prediction were NaN or infinite.
void check_finite(const Prediction& prediction);

/// Chooses one sequence's tokens. It tells Select what to return, which is a few candidates unless
/// top-k is off or very large, and finishes the job. It allocates only when built.
class Sampler {
 public:
  Sampler(SamplingOptions options, int vocabulary, int context);

  /// What to ask for the token that follows `history` and then `pending`. Valid until the next
  /// call.
  Selection selection(std::span<const Token> history, std::span<const Token> pending = {});
  /// Throws as `check_finite` does.
  Token sample(const Prediction& prediction);
  /// The distribution that the latest token was drawn from: the tokens that every step kept, with
  /// their logits after temperature. Valid until the next `sample`.
  [[nodiscard]] Prediction distribution() const;

 private:
  [[nodiscard]] bool needs_all_logits() const;
  void add_penalties(std::span<const Token> history, std::span<const Token> pending);
  /// Leaves in `candidates_`, best first, the tokens that top-k keeps and min-p might. Returns the
  /// logarithm of the softmax denominator over all that top-k keeps.
  double apply_top_k(const Prediction& prediction, float lowest_logit);
  /// Applies the temperature to `candidates_`, and draws one of them.
  Token draw();

  SamplingOptions options_;
  int top_k_;
  int window_;
  std::mt19937 random_;
  std::vector<Token> recent_;
  std::vector<LogitAdjustment> adjustments_;
  std::vector<Candidate> candidates_;
  std::vector<float> weights_;
  double total_weight_ = 1;
};

}  // namespace kamerton
