#pragma once

#include <map>
#include <optional>

namespace kamerton::speech {

struct LanguageGuess {
  int index = 0;  ///< In `languages()`.
  float probability = 0;
};

/// Finds a recording's language from the model's guess for each window. The model names a language
/// for music and noise too, so only the windows that turn out to hold speech have a vote.
class LanguageVote {
 public:
  /// The language to decode a window in: the leader, were its guess counted too.
  [[nodiscard]] int language_for(LanguageGuess guess) const;
  /// `weight` is 1 for a window of clear speech, and 0 for one with none.
  void count(LanguageGuess guess, float weight);

  /// Whether the leader is so far ahead that no further window need be asked.
  [[nodiscard]] bool settled() const;
  /// The leader's likeliest guess, or without any speech the likeliest of all.
  [[nodiscard]] LanguageGuess result() const;

 private:
  struct Tally {
    float votes = 0;  ///< The weighted sum of the probabilities.
    float highest = 0;
  };

  std::map<int, Tally> tallies_;
  std::optional<int> leader_;
  LanguageGuess without_speech_;
};

}  // namespace kamerton::speech
