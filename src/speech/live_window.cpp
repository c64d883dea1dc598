#include "speech/live_window.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <optional>
#include <utility>

#include "speech/silence.h"
#include "speech/speech_edges.h"
#include "speech/words/words.h"

namespace kamerton::speech {
namespace {

/// Each pass costs a whole window's encoding, however little is new.
constexpr std::int64_t least_news = samples_in(900);
/// A word is given out once the model has heard this much beyond it, or a pause.
constexpr std::int64_t lookahead_ms = 700;
constexpr std::int64_t short_pause = samples_in(400);
/// The window starts afresh at a long pause, at any pause once it is `usual_length`, and between
/// two words at `greatest_length`.
constexpr std::int64_t long_pause = samples_in(1000);
constexpr std::int64_t usual_length = samples_in(12'000);
constexpr std::int64_t greatest_length = samples_in(20'000);
/// What stays of a full window that has no words near its end.
constexpr std::int64_t heard_again = samples_in(3000);

/// The samples after the last sound, or 0 if no sound stands out.
std::int64_t closing_silence(std::span<const float> samples) {
  const std::vector<Sound> sounds = find_sounds(samples);
  return sounds.empty() ? 0 : std::ssize(samples) - sounds.back().end;
}

bool ends_in_pause(const Window& window, std::span<const float> samples) {
  return window.ends_clearly || closing_silence(samples) >= short_pause;
}

/// How many of a segment's first tokens are in words that end by a time. The last word never is,
/// since nothing shows that it has ended.
std::size_t tokens_before(const TranscriptSegment& segment, std::int64_t time_ms) {
  std::size_t count = 0;
  for (const TranscriptWord& word : std::span(segment.words).first(segment.words.size() - 1)) {
    count += word.end_ms <= time_ms ? word.tokens : 0;
  }
  return count;
}

}  // namespace

bool LiveWindow::due(const Window& window, std::span<const float> samples) const {
  const std::int64_t news = window.end - std::max(heard_to_, window.begin);
  return !window.open || news >= least_news ||
         ((news > 0 || holds_back_) && ends_in_pause(window, samples));
}

Harvest LiveWindow::harvest(const Lexicon& lexicon, const Reading& reading, const Window& window,
                            std::span<const float> samples) {
  heard_to_ = window.end;
  holds_back_ = !ends_in_pause(window, samples);
  Harvest result{.resume = window.begin};
  // More sound may set a loop right.
  const bool trusted = !reading.silent && !(reading.loops && window.open);
  std::optional<TranscriptSegment> segment =
      trusted ? whole_segment(lexicon, reading, window) : std::nullopt;
  if (segment) {
    const std::size_t count =
        holds_back_ ? tokens_before(*segment, milliseconds_in(window.end) - lookahead_ms)
                    : segment->tokens.size();
    if (count > 0) {
      result.segments.push_back(slice(*segment, 0, count));
    }
  }
  fit_to_speech(result.segments, window, samples);
  for (TranscriptSegment& given : result.segments) {
    // Each pass aligns the earlier words a little differently.
    for (TranscriptWord& word : given.words) {
      word.start_ms = std::max(word.start_ms, said_to_ms_);
      said_to_ms_ = word.end_ms = std::max(word.end_ms, word.start_ms);
    }
    follow_words(given);
    std::ranges::transform(given.tokens, std::back_inserter(tokens_), &TranscriptToken::id);
    words_.insert(words_.end(), given.words.begin(), given.words.end());
  }
  move_on(window, samples, result);
  return result;
}

std::int64_t LiveWindow::pass_over(const Window& window) {
  heard_to_ = window.end;
  holds_back_ = false;
  tokens_.clear();
  words_.clear();
  // A word may just be starting.
  return window.open ? std::max(window.begin, window.end - long_pause) : window.end;
}

void LiveWindow::move_on(const Window& window, std::span<const float> samples, Harvest& harvest) {
  const std::int64_t length = std::ssize(samples);
  const bool full = !window.open || length >= greatest_length || tokens_.size() > most_tokens_;
  if (!holds_back_) {
    const std::int64_t silence = window.open ? closing_silence(samples) : 0;
    if (full || silence >= long_pause || length >= usual_length) {
      forget_before(std::numeric_limits<std::int64_t>::max(), harvest);
      harvest.resume = window.end - std::min(silence, long_pause);
    }
    return;
  }
  if (!full) {
    return;
  }
  // The best pause in the later half of what has been given out.
  const std::int64_t said_to = words_.empty() ? 0 : samples_in(said_to_ms_) - window.begin;
  const std::int64_t cut =
      said_to > length / 2 && length > long_pause
          ? static_cast<std::int64_t>(find_pause(samples, said_to / 2, said_to).sample)
          : std::max(said_to, length - heard_again);
  harvest.resume = window.begin + cut;
  forget_before(harvest.resume, harvest);
}

void LiveWindow::forget_before(std::int64_t sample, Harvest& harvest) {
  auto word = words_.begin();
  auto token = tokens_.begin();
  for (; word != words_.end(); ++word) {
    const bool passed = samples_in(word->start_ms + word->end_ms) / 2 <= sample;
    if (!passed && std::cmp_less_equal(tokens_.end() - token, most_tokens_)) {
      break;
    }
    token += static_cast<std::ptrdiff_t>(word->tokens);
  }
  harvest.tokens.assign(tokens_.begin(), token);
  tokens_.erase(tokens_.begin(), token);
  words_.erase(words_.begin(), word);
}

}  // namespace kamerton::speech
