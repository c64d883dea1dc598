#pragma once

#include <random>
#include <span>
#include <vector>

#include "speech/batcher.h"
#include "speech/token_rules.h"

namespace kamerton::speech {

/// One reading of a window.
struct Hypothesis {
  std::vector<Token> tokens;  ///< Without the end token.
  std::vector<float> logprobs;
  double total = 0;  ///< Of the log-probabilities, with the end token's.
  bool ended = false;

  [[nodiscard]] double mean() const {
    return total / static_cast<double>(tokens.size() + (ended ? 1 : 0));
  }
};

struct SearchPlan {
  SequenceId window = 0;  ///< Encoded already.
  int text_context = 0;
  std::vector<Token> context;  ///< Up to the start token.
  std::vector<Token> task;     ///< What follows that: the language, and so on.
  std::vector<Token> said;     ///< The window's first text, which the search only continues.
  bool timestamps = true;
  /// At temperature 0 the width of the beam, and above it the number of samples.
  int width = 1;
  float temperature = 0;
  std::uint32_t seed = 0;
};

/// Decodes one window.
class Search final : public Task {
 public:
  Search(const TokenRules& rules, SearchPlan plan);

  void start(Engine& engine) override;
  void advance(Engine& engine, std::span<const Output> outputs) override;
  [[nodiscard]] bool done() const override { return beams_.empty() && !finished_.empty(); }
  void release(Engine& engine) override;

  /// Once it is done: the reading with the best mean, and one that ended if any did.
  [[nodiscard]] const Hypothesis& best() const;
  [[nodiscard]] float no_speech_probability() const { return no_speech_; }

 private:
  struct Beam {
    SequenceId sequence = 0;
    Hypothesis text;
    TokenMask mask{0};
  };

  /// A token that may follow a beam.
  struct Branch {
    std::size_t beam;
    Token token;
    float logprob;
  };

  /// What the batch in flight holds.
  enum class Phase { context, task, text };

  void take_context(Engine& engine, const Prediction& prediction);
  void take_text(Engine& engine, std::span<const Output> outputs);
  void submit(Engine& engine, Beam& beam, std::span<const Token> tokens) const;
  /// Adds the `count` best tokens, or at a temperature as many samples.
  void branch_out(std::size_t beam, const Prediction& prediction, int count,
                  std::vector<Branch>& branches);
  Token sample(std::span<const float> logits, float highest);
  void follow(Engine& engine, std::span<const Branch> branches);

  const TokenRules& rules_;
  SearchPlan plan_;
  Phase phase_ = Phase::context;
  std::size_t most_tokens_;
  std::mt19937 random_;
  float no_speech_ = 0;
  std::vector<Beam> beams_;
  std::vector<Hypothesis> finished_;
  std::vector<float> weights_;
};

}  // namespace kamerton::speech
