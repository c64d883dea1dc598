#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "program/batch.h"

namespace kamerton {

/// The tokens that may still be drawn, of which there is always one. The best are *listed*, in
/// order, starting with those that Select returned. The others stay in its row of logits, which is
/// neither read nor sorted unless a sampler reaches past the list or needs a sum over all tokens.
class Candidates {
 public:
  /// It allocates only if more than `most_listed` come to be listed, or at the first `transform`
  /// that meets unlisted tokens.
  Candidates(int vocabulary, int most_listed);

  /// Starts from a prediction with at least one candidate. Its logits must last until the next
  /// reset. If it has none, its candidates are the only tokens, but its denominator still holds.
  void reset(const Prediction& prediction);

  /// The token of that rank, from 0 for the best, if there are so many.
  std::optional<Candidate> at(std::size_t rank) {
    if (rank >= listed_.size()) {
      list_up_to(rank);
    }
    return rank < listed_.size() ? std::optional(listed_[rank]) : std::nullopt;
  }
  [[nodiscard]] Candidate best() const { return listed_.front(); }
  /// log(sum(exp(logit))).
  double log_denominator();
  double probability(float logit);
  [[nodiscard]] double entropy() const;
  /// The number of tokens, with those that are only masked. llama.cpp keeps such tokens, and counts
  /// them for its dynamic temperature.
  [[nodiscard]] std::size_t width() const;
  /// The listed tokens, at least `count` if there are so many, with log probabilities for logits.
  /// Only `reset` and this may follow.
  std::span<const Candidate> normalize(std::size_t count);

  /// Calls `visit` with each candidate, in no particular order.
  template <typename Visit>
  void for_each(const Visit& visit) const {
    for (const Candidate& candidate : listed_) {
      visit(candidate);
    }
    for (Token token = 0; token < std::ssize(row_); ++token) {
      if (is_unlisted(token)) {
        visit(Candidate{token, row_[token] * factor_});
      }
    }
  }

  void keep_best(std::size_t count);
  /// A token of rank `count` must have been seen.
  void drop_best(std::size_t count);
  /// Drops the tokens below a logit, but never the best.
  void drop_below(float logit);
  /// The same, but they still count in `width`.
  void mask_below(float logit);
  /// Multiplies the logits by a positive number.
  void scale(float factor);
  /// Leaves these tokens, which are best first.
  void assign(std::span<const Candidate> tokens);

  /// Gives each candidate the logit that `change` returns for it.
  template <typename Change>
  void transform(const Change& change) {
    const auto changed = [&](Candidate candidate) {
      return std::max<float>(lowest, change(candidate));
    };
    own_row_.resize(std::max(own_row_.size(), row_.size()));
    for (Token token = 0; token < std::ssize(row_); ++token) {
      own_row_[token] = is_unlisted(token) ? changed({token, row_[token] * factor_}) : -infinity;
    }
    for (Candidate& candidate : listed_) {
      candidate.logit = changed(candidate);
    }
    reorder();
  }

 private:
  static constexpr float infinity = std::numeric_limits<float>::infinity();
  static constexpr float lowest = std::numeric_limits<float>::lowest();

  /// Select's order. It is an object, so that sorts inline it.
  static constexpr auto better = [](const Candidate& left, const Candidate& right) {
    return left.logit != right.logit ? left.logit > right.logit : left.token < right.token;
  };
  [[nodiscard]] bool is_unlisted(Token token) const {
    return row_[token] * factor_ >= floor_ && better(boundary_, {token, row_[token]});
  }
  void take_row(std::span<const float> row, Candidate boundary);
  void list_up_to(std::size_t rank);
  /// Lists the best `count` of the unlisted tokens.
  void list_more(std::size_t count);
  // Two ways to append those, in order, with their logits as in the row.
  /// In one pass over the row, which passes by most tokens.
  void append_few(std::size_t count);
  /// By sorting them all, once for each row.
  void append_many(std::size_t count);
  void reorder();

  std::size_t vocabulary_;
  std::vector<Candidate> listed_;
  std::optional<double> log_denominator_;
  std::optional<std::size_t> width_;  ///< Unset if no token is masked.

  // The unlisted tokens are those of `row_` that come after `boundary_` and reach `floor_`.
  std::span<const float> row_;  ///< Empty if there are none.
  Candidate boundary_;          ///< With its logit as in the row.
  float factor_ = 1;            ///< From the row's values to logits.
  float floor_ = lowest;
  std::vector<float> own_row_;  ///< The row, after a transform.
  /// Empty, or the next of the row's tokens, in order. `floor_` may since have passed some.
  std::span<const Candidate> upcoming_;
  std::vector<Candidate> sorted_;  ///< What that views.
  std::vector<Candidate> sorting_scratch_;
};

}  // namespace kamerton
