#include "service/speculation/context_drafter.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <utility>

namespace kamerton {
namespace {

constexpr unsigned hash_bits = 14;
constexpr int tries_per_index = 16;
constexpr int least_match = 2;
/// A match this long is taken for a copy.
constexpr int copy_length = 8;
/// An edit replaces, adds or removes up to this many tokens, and a match after it gains a bonus.
constexpr int longest_edit = 24;
constexpr int resuming_bonus = 7;

struct LengthClass {
  int least;
  float prior;   ///< Roughly how often the next token agrees, in prose and code together.
  float memory;  ///< Long matches seldom fail, so it takes more trials to tell how seldom.
};

constexpr std::array<LengthClass, 8> match_classes{{{2, 0.15F, 0.97F},
                                                    {3, 0.25F, 0.97F},
                                                    {4, 0.35F, 0.97F},
                                                    {6, 0.5F, 0.97F},
                                                    {8, 0.65F, 0.97F},
                                                    {12, 0.8F, 0.98F},
                                                    {20, 0.9F, 0.99F},
                                                    {RepeatFinder::longest_match, 0.95F, 0.995F}}};

std::size_t class_of(int length) {
  return std::ranges::upper_bound(match_classes, length, {}, &LengthClass::least) -
         match_classes.begin() - 1;
}

std::size_t hash_tokens(std::span<const Token> tokens) {
  std::uint32_t hash = 0;
  for (const Token token : tokens) {
    hash = (hash + static_cast<std::uint32_t>(token) + 1) * 0x9E3779B1U;
    hash ^= hash >> 15U;
  }
  return hash >> (32 - hash_bits);
}

/// How many of the tokens before `next` are also the text's last.
int match_length(std::span<const Token> text, int next) {
  const auto before = text.first(next).last(std::min(next, +RepeatFinder::longest_match));
  return static_cast<int>(std::mismatch(before.rbegin(), before.rend(), text.rbegin()).first -
                          before.rbegin());
}

}  // namespace

void RepeatFinder::clear() {
  for (Index& index : indices_) {
    index.latest.assign(std::size_t{1} << hash_bits, 0);
    index.earlier.assign(index.length, 0);
  }
  copy_distance_ = 0;
}

RepeatFinder::Match RepeatFinder::find(std::span<const Token> text) {
  const auto end = static_cast<int>(text.size());
  const int expected = end - copy_distance_;
  const bool resumes = copy_distance_ > 0 && end - copy_end_ <= longest_edit;
  Match best;
  const auto consider = [&](int next) {
    int length = match_length(text, next);
    if (length > 0 && resumes && std::abs(next - expected) <= longest_edit) {
      length = std::min(length + resuming_bonus, +longest_match);
    }
    if (length > best.length ||
        (length == best.length && std::abs(next - expected) < std::abs(best.next - expected))) {
      best = {next, length};
    }
  };
  for (int next = std::max(1, expected - longest_edit);
       resumes && next < std::min(end, expected + longest_edit + 1); ++next) {
    consider(next);
  }
  for (Index& index : indices_) {
    const auto latest_like = [&](int position) -> int& {
      return index.latest[hash_tokens(text.first(position).last(index.length))];
    };
    for (auto position = static_cast<int>(index.earlier.size()); position < end; ++position) {
      index.earlier.push_back(std::exchange(latest_like(position), position));
    }
    int next = end > index.length ? latest_like(end) : 0;
    for (int tries = 0; next > 0 && tries < tries_per_index; ++tries, next = index.earlier[next]) {
      consider(next);
    }
  }
  if (match_length(text, best.next) >= copy_length) {
    copy_distance_ = end - best.next;
    copy_end_ = end;
  }
  return best.length >= least_match ? best : Match();
}

ContextDrafter::ContextDrafter(const Sequences& sequences, int sequence_count)
    : sequences_(sequences), followers_(sequence_count) {}

void ContextDrafter::begin(SequenceId sequence, const CacheScope& /*scope*/, bool /*may_reuse*/) {
  Follower& follower = followers_[sequence];
  follower.finder.clear();
  follower.length = 0;
  follower.match = {};
  follower.rates = {};
}

Forecast ContextDrafter::forecast(SequenceId sequence) {
  Follower& own = followers_[sequence];
  const std::span<const Token> text = sequences_.tokens(sequence);
  if (own.length == 0) {
    own.length = static_cast<int>(text.size()) - 1;
  }
  while (own.length < std::ssize(text)) {
    if (own.match.length > 0) {
      const std::size_t kind = class_of(own.match.length);
      own.rates.at(kind).record(text[own.match.next] == text[own.length],
                                match_classes.at(kind).memory);
    }
    own.match = own.finder.find(text.first(++own.length));
  }
  Forecast forecast{.count = own.match.length > 0 ? max_drafts : 0};
  float chance = 1;
  for (int depth = 0; depth < forecast.count; ++depth) {
    const std::size_t kind = class_of(own.match.length + depth);
    forecast.chances.at(depth) = chance *=
        own.rates.at(kind).estimate(match_classes.at(kind).prior);
  }
  return forecast;
}

void ContextDrafter::draft(std::span<Draft* const> drafts) {
  for (Draft* draft : drafts) {
    // A copy that reaches the text's end goes on with what it has itself written.
    const std::span<const Token> period =
        sequences_.tokens(draft->sequence).subspan(followers_[draft->sequence].match.next);
    for (int depth = 0; depth < draft->most && !is_media(period[depth % period.size()]); ++depth) {
      draft->tokens.push_back(period[depth % period.size()]);
    }
  }
}

}  // namespace kamerton
