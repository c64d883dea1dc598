#include "engine/sampling/candidates.h"

#include <cmath>

#include "engine/sampling/radix_sort.h"

namespace kamerton {
namespace {

/// To pick and sort more tokens than this takes longer than a radix sort of a large vocabulary.
constexpr std::size_t most_by_comparing = 16384;

}  // namespace

Candidates::Candidates(int vocabulary, int most_listed) : vocabulary_(vocabulary) {
  listed_.reserve(most_listed);
  if (most_listed > max_candidates) {
    sorted_.reserve(vocabulary);
    sorting_scratch_.reserve(vocabulary);
  }
}

void Candidates::reset(const Prediction& prediction) {
  listed_.assign(prediction.candidates.begin(), prediction.candidates.end());
  log_denominator_ = prediction.log_denominator;
  width_ = vocabulary_;
  take_row(prediction.logits, listed_.back());
}

double Candidates::log_denominator() {
  if (!log_denominator_) {
    const float top = best().logit;
    double sum = 0;
    for_each([&](Candidate candidate) { sum += std::exp(candidate.logit - top); });
    log_denominator_ = top + std::log(sum);
  }
  return *log_denominator_;
}

double Candidates::probability(float logit) {
  return std::exp(logit - log_denominator());
}

double Candidates::entropy() const {
  const float top = best().logit;
  double sum = 0;
  double weighted_gaps = 0;
  for_each([&](Candidate candidate) {
    const double weight = std::exp(candidate.logit - top);
    sum += weight;
    weighted_gaps += weight * (top - candidate.logit);
  });
  return std::log(sum) + weighted_gaps / sum;
}

std::size_t Candidates::width() const {
  if (width_) {
    return *width_;
  }
  std::size_t count = 0;
  for_each([&](Candidate /*candidate*/) { ++count; });
  return count;
}

std::span<const Candidate> Candidates::normalize(std::size_t count) {
  at(std::max<std::size_t>(count, 1) - 1);
  const double denominator = log_denominator();
  for (Candidate& candidate : listed_) {
    candidate.logit = static_cast<float>(candidate.logit - denominator);
  }
  log_denominator_ = 0;
  row_ = {};
  return listed_;
}

void Candidates::keep_best(std::size_t count) {
  if (count >= vocabulary_) {
    return;
  }
  if (at(count - 1)) {
    listed_.resize(count);
    row_ = {};
    log_denominator_.reset();
  }
  if (width_) {
    width_ = std::min(*width_, count);
  }
}

void Candidates::drop_best(std::size_t count) {
  if (count == 0) {
    return;
  }
  listed_.erase(listed_.begin(), listed_.begin() + static_cast<std::ptrdiff_t>(count));
  log_denominator_.reset();
  if (width_) {
    *width_ -= count;
  }
}

void Candidates::drop_below(float logit) {
  const auto first_below = std::find_if(listed_.begin() + 1, listed_.end(),
                                        [&](Candidate other) { return other.logit < logit; });
  if (first_below != listed_.end()) {
    listed_.erase(first_below, listed_.end());
    row_ = {};
  }
  floor_ = std::max(floor_, logit);
  log_denominator_.reset();
  width_.reset();
}

void Candidates::mask_below(float logit) {
  const std::size_t before = width();
  drop_below(logit);
  width_ = before;
}

void Candidates::scale(float factor) {
  for (Candidate& candidate : listed_) {
    candidate.logit *= factor;
  }
  factor_ *= factor;
  floor_ = std::max(lowest, floor_ * factor);
  log_denominator_.reset();
}

void Candidates::assign(std::span<const Candidate> tokens) {
  listed_.assign(tokens.begin(), tokens.end());
  row_ = {};
  log_denominator_.reset();
  width_.reset();
}

void Candidates::take_row(std::span<const float> row, Candidate boundary) {
  row_ = row;
  boundary_ = boundary;
  factor_ = 1;
  floor_ = lowest;
  upcoming_ = {};
}

void Candidates::list_up_to(std::size_t rank) {
  constexpr std::size_t growth = 7;
  if (!row_.empty()) {
    list_more(std::max(rank + 1 - listed_.size(), growth * listed_.size()));
  }
}

void Candidates::list_more(std::size_t count) {
  const std::size_t start = listed_.size();
  if (count > most_by_comparing || !upcoming_.empty()) {
    append_many(count);
  } else {
    append_few(count);
  }
  if (listed_.size() == start + count) {
    boundary_ = listed_.back();
  } else {
    row_ = {};
  }
  for (Candidate& candidate : std::span(listed_).subspan(start)) {
    candidate.logit *= factor_;
  }
}

void Candidates::append_few(std::size_t count) {
  const std::size_t start = listed_.size();
  const auto added = [&] { return std::span(listed_).subspan(start); };
  float worst_kept = -infinity;
  const auto trim = [&] {
    const std::span unsorted = added();
    std::ranges::nth_element(unsorted, std::next(unsorted.begin(), count - 1), better);
    listed_.resize(start + count);
    worst_kept = listed_.back().logit;
  };
  for (Token token = 0; token < std::ssize(row_); ++token) {
    if (row_[token] > worst_kept && is_unlisted(token)) {
      listed_.push_back({token, row_[token]});
      if (added().size() == 2 * count) {
        trim();
      }
    }
  }
  if (added().size() > count) {
    trim();
  }
  std::ranges::sort(added(), better);
}

void Candidates::append_many(std::size_t count) {
  if (upcoming_.empty()) {
    sorted_.clear();
    for (Token token = 0; token < std::ssize(row_); ++token) {
      if (is_unlisted(token)) {
        sorted_.push_back({token, row_[token]});
      }
    }
    radix_sort(sorted_, sorting_scratch_);
    upcoming_ = sorted_;
  }
  const std::span wanted = upcoming_.first(std::min(count, upcoming_.size()));
  const auto end = std::ranges::partition_point(
      wanted, [&](Candidate candidate) { return is_unlisted(candidate.token); });
  listed_.insert(listed_.end(), wanted.begin(), end);
  upcoming_ = upcoming_.subspan(end - wanted.begin());
}

void Candidates::reorder() {
  log_denominator_.reset();
  if (row_.empty()) {
    std::ranges::sort(listed_, better);
    return;
  }
  for (const auto& [token, logit] : listed_) {
    own_row_[token] = logit;
  }
  listed_.clear();
  take_row(own_row_, {.token = -1, .logit = infinity});
  list_more(max_candidates);
}

}  // namespace kamerton
