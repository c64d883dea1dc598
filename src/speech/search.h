#pragma once

#include <random>
#include <span>
#include <vector>

#include "speech/runner.h"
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
  int slot = 0;
  std::vector<Token> context;  ///< Up to the start token.
  std::vector<Token> task;     ///< What follows that: the language, and so on.
  bool timestamps = true;
  /// At temperature 0 the width of the beam, and above it the number of samples.
  int width = 1;
  float temperature = 0;
  std::uint32_t seed = 0;
};

/// Decodes one window a step at a time, so that several searches can share their steps.
class Search {
 public:
  /// Runs the prompt, and chooses the first tokens.
  Search(Runner& runner, const TokenRules& rules, const SearchPlan& plan);

  [[nodiscard]] bool done() const { return beams_.empty(); }
  /// Appends the next step's turns, which stay valid until `advance`.
  void add_turns(std::vector<Turn>& turns);
  /// Takes those turns' predictions from the front.
  void advance(std::span<const Prediction>& predictions);

  /// Once it is done: the reading with the best mean, and one that ended if any did.
  [[nodiscard]] const Hypothesis& best() const;
  [[nodiscard]] float no_speech_probability() const { return no_speech_; }

 private:
  struct Beam {
    TextSequence sequence;
    Hypothesis text;
    TokenMask mask;
  };

  /// A token that may follow a beam.
  struct Branch {
    std::size_t beam;
    Token token;
    float logprob;
  };

  [[nodiscard]] Turn turn_for(Beam& beam, std::span<const Token> tokens) const;
  /// Adds the `count` best tokens, or at a temperature as many samples.
  void branch_out(std::size_t beam, const Prediction& prediction, int count,
                  std::vector<Branch>& branches);
  Token sample(std::span<const float> logits, float highest);
  void follow(std::span<const Branch> branches);

  const TokenRules& rules_;
  int slot_;
  bool timestamps_;
  int width_;
  float temperature_;
  std::size_t most_tokens_;
  std::mt19937 random_;
  float no_speech_ = 0;
  std::vector<Beam> beams_;
  std::vector<Hypothesis> finished_;
  std::vector<float> weights_;
};

}  // namespace kamerton::speech
