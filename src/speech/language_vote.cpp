#include "speech/language_vote.h"

#include <algorithm>

namespace kamerton::speech {

int LanguageVote::language_for(LanguageGuess guess) const {
  LanguageVote trial = *this;
  trial.count(guess, 1);
  return trial.result().index;
}

void LanguageVote::count(LanguageGuess guess, float weight) {
  if (weight == 0) {
    without_speech_ = std::ranges::max(without_speech_, guess, {}, &LanguageGuess::probability);
    return;
  }
  Tally& tally = tallies_[guess.index];
  tally.votes += weight * guess.probability;
  tally.highest = std::max(tally.highest, guess.probability);
  if (!leader_ || tally.votes > tallies_.at(*leader_).votes) {
    leader_ = guess.index;
  }
}

bool LanguageVote::settled() const {
  // One window of clear speech gives this, and related languages need a few.
  constexpr float least_lead = 0.8F;
  float runner_up = 0;
  for (const auto& [index, tally] : tallies_) {
    runner_up = std::max(runner_up, index == leader_ ? 0 : tally.votes);
  }
  return leader_ && tallies_.at(*leader_).votes >= runner_up + least_lead;
}

LanguageGuess LanguageVote::result() const {
  return leader_ ? LanguageGuess{*leader_, tallies_.at(*leader_).highest} : without_speech_;
}

}  // namespace kamerton::speech
