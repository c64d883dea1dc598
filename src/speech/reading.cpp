#include "speech/reading.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <iterator>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"
#include "speech/silence.h"
#include "speech/speech_edges.h"
#include "speech/words/words.h"

namespace kamerton::speech {
namespace {

constexpr std::size_t entropy_tokens = 32;
/// Natural text stays under this.
constexpr float looping_ratio = 2.4F;
/// A window that gains less than this would be heard again nearly as it was.
constexpr std::int64_t least_advance = sample_rate;
/// How far from a timestamp its pause may lie.
constexpr std::int64_t timestamp_error = sample_rate / 5;
/// A longer last phrase costs too much to hear again.
constexpr std::int64_t longest_fragment = 8 * sample_rate;
/// More speech than this after the last timestamp means that the model stopped early. Less may be
/// the timestamp's own error, unless the model has opened another segment.
constexpr double overlooked_seconds = 0.5;
constexpr double announced_seconds = 0.1;
/// The phrases that the model makes up for music, such as "Thanks for watching!", are shorter.
constexpr std::size_t least_spoken_bytes = 24;

float compression_ratio_of(std::string_view text) {
  uLongf size = compressBound(text.size());
  std::vector<Bytef> packed(size);
  if (compress(packed.data(), &size, reinterpret_cast<const Bytef*>(text.data()), text.size()) !=
      Z_OK) {
    throw ResourceError("there is too little memory to compress a transcript");
  }
  return static_cast<float>(text.size()) / static_cast<float>(size);
}

/// "[BLANK_AUDIO]", "(wind blowing)".
bool is_remark(std::string_view text) {
  return (text.starts_with(" [") && text.ends_with(']')) ||
         (text.starts_with(" (") && text.ends_with(')'));
}

/// The bytes of `text` that lie in words, outside any remark in brackets, stars or notes.
std::size_t spoken_bytes(std::string_view text) {
  using Marks = std::pair<std::string_view, std::string_view>;
  constexpr std::array<Marks, 5> remarks{
      {{"[", "]"}, {"(", ")"}, {"*", "*"}, {"♪", "♪"}, {"♫", "♫"}}};
  std::size_t count = 0;
  while (!text.empty()) {
    const auto* remark = std::ranges::find_if(
        remarks, [&](const Marks& marks) { return text.starts_with(marks.first); });
    if (remark != remarks.end()) {
      const std::size_t close = text.find(remark->second, 1);
      text.remove_prefix(close == std::string_view::npos ? text.size()
                                                         : close + remark->second.size());
    } else {
      const auto byte = static_cast<unsigned char>(text.front());
      count += byte >= 0x80 || std::isalnum(byte) != 0 ? 1 : 0;
      text.remove_prefix(1);
    }
  }
  return count;
}

/// In nats.
double entropy_of(std::span<const Token> tokens) {
  std::map<Token, double> shares;
  for (const Token token : tokens) {
    shares[token] += 1 / static_cast<double>(tokens.size());
  }
  double entropy = 0;
  for (const auto& [token, share] : shares) {
    entropy -= share * std::log(share);
  }
  return entropy;
}

/// The tokens [first, end) of a reading: text, and the timestamps around it. Times are in samples
/// from the window's start.
struct Phrase {
  std::size_t first = 0;
  std::size_t end = 0;
  std::int64_t start = 0;
  std::optional<std::int64_t> stop;  ///< Unset if no timestamp closes it.
};

std::vector<Phrase> find_phrases(const SpecialTokens& specials, std::span<const Token> tokens) {
  std::vector<Phrase> phrases;
  Phrase phrase;
  for (std::size_t index = 0; index < tokens.size(); ++index) {
    phrase.end = index + 1;
    if (specials.is_text(tokens[index])) {
      continue;
    }
    const std::int64_t time =
        samples_in(std::int64_t{timestamp_ms} * (tokens[index] - specials.first_timestamp));
    if (index > 0 && specials.is_text(tokens[index - 1])) {
      phrase.stop = time;
      phrases.push_back(phrase);
    }
    phrase = {.first = index, .start = time};
  }
  if (!tokens.empty() && specials.is_text(tokens.back())) {
    phrases.push_back(phrase);
  }
  return phrases;
}

/// Whether the audio from a phrase's start on is too short for anyone to say it.
bool is_invented(const Phrase& phrase, std::size_t bytes, std::int64_t length) {
  // Fast speech, in a script of three bytes to a letter, with slack for the timestamp.
  constexpr std::int64_t bytes_per_second = 60;
  constexpr std::int64_t slack = 20;
  const std::int64_t left = length - phrase.start;
  return left <= 0 || std::cmp_greater(bytes, slack + left * bytes_per_second / sample_rate);
}

/// Drops a last phrase that is better heard again, and returns how many samples the rest cover.
std::int64_t settle(std::vector<Phrase>& phrases, const Hypothesis& text, const Window& window,
                    std::span<const float> samples, bool may_resume) {
  const std::int64_t length = std::ssize(samples);
  const auto can_resume_at = [&](std::optional<std::int64_t> sample) {
    return sample >= least_advance && sample < length;
  };
  if (phrases.size() > 1 && can_resume_at(phrases[phrases.size() - 2].stop)) {
    const std::int64_t boundary = *phrases[phrases.size() - 2].stop;
    const Pause pause = find_pause(samples, boundary - timestamp_error, boundary + timestamp_error);
    // The window may have ended inside a sentence, which the model is apt to finish by guessing.
    const bool fragment = pause.clear && length - boundary < longest_fragment;
    const bool cut_off = may_resume && !window.last && (fragment || !window.ends_clearly);
    if (cut_off || (!text.ended && !phrases.back().stop)) {
      phrases.pop_back();
      phrases.back().stop = std::clamp<std::int64_t>(pause.sample, phrases.back().start, boundary);
      return static_cast<std::int64_t>(pause.sample);
    }
  }
  if (phrases.empty() || !can_resume_at(phrases.back().stop)) {
    return length;
  }
  const bool announced = phrases.back().end < text.tokens.size();
  const double most_left = announced ? announced_seconds : overlooked_seconds;
  const std::int64_t stop = *phrases.back().stop;
  return !text.ended || loud_seconds(samples, stop) > most_left ? stop : length;
}

/// Unset if the phrase is blank.
std::optional<TranscriptSegment> segment_of(const Lexicon& lexicon, const Reading& reading,
                                            const Window& window, const Phrase& phrase) {
  const auto milliseconds = [&](std::int64_t sample) {
    return milliseconds_in(std::min(window.begin + sample, window.end));
  };
  const std::span<const Token> tokens = reading.text.tokens;
  TranscriptSegment segment{
      .start_ms = milliseconds(phrase.start),
      .end_ms = milliseconds(phrase.stop.value_or(window.end - window.begin)),
      .text = repair_utf8(lexicon.text(tokens.subspan(phrase.first, phrase.end - phrase.first))),
      .window_ms = milliseconds(0),
      .temperature = reading.temperature,
      .average_logprob = static_cast<float>(reading.text.mean()),
      .no_speech_probability = reading.no_speech,
      .compression_ratio = reading.compression_ratio};
  if (segment.text.find_first_not_of(' ') == std::string::npos) {
    return std::nullopt;
  }
  const bool timed = !reading.times.empty();
  for (std::size_t index = phrase.first; index < phrase.end; ++index) {
    if (lexicon.specials().is_text(tokens[index])) {
      segment.tokens.push_back({.id = tokens[index],
                                .text = std::string(lexicon.piece(tokens[index])),
                                .probability = std::exp(reading.text.logprobs[index]),
                                .start_ms = timed ? milliseconds(reading.times[index]) : 0,
                                .end_ms = timed ? milliseconds(reading.times[index + 1]) : 0});
    }
  }
  if (timed) {
    segment.words = find_words(segment.tokens);
  }
  return segment;
}

}  // namespace

Reading::Reading(const Lexicon& lexicon, const TranscribeOptions& options, Hypothesis best,
                 float no_speech_probability, float search_temperature)
    : text(std::move(best)),
      temperature(search_temperature),
      no_speech(no_speech_probability),
      unlikely(text.mean() < options.logprob_threshold) {
  const std::string bytes = lexicon.text(text.tokens);
  compression_ratio = compression_ratio_of(bytes);
  silent = no_speech > options.no_speech_threshold && (unlikely || is_remark(bytes));
  std::vector<Token> words = text.tokens;
  std::erase_if(words, [&](Token token) { return !lexicon.specials().is_text(token); });
  loops = (!text.ended && compression_ratio > looping_ratio) ||
          (words.size() > entropy_tokens &&
           entropy_of(std::span(words).last(entropy_tokens)) < options.entropy_threshold);
  spoken = !silent && !loops && spoken_bytes(bytes) >= least_spoken_bytes;
}

bool Reading::better_than(const Reading& other) const {
  return std::tuple(!loops, text.mean()) > std::tuple(!other.loops, other.text.mean());
}

std::optional<TranscriptSegment> whole_segment(const Lexicon& lexicon, const Reading& reading,
                                               const Window& window) {
  return segment_of(lexicon, reading, window, {.end = reading.text.tokens.size()});
}

Harvest harvest(const Lexicon& lexicon, const Reading& reading, const Window& window,
                std::span<const float> samples, bool may_resume) {
  if (reading.silent) {
    return {.resume = window.end};
  }
  const std::span<const Token> tokens = reading.text.tokens;
  std::vector<Phrase> phrases = find_phrases(lexicon.specials(), tokens);
  const auto tokens_of = [&](const Phrase& phrase) {
    return tokens.subspan(phrase.first, phrase.end - phrase.first);
  };
  const auto invented = [&](const Phrase& phrase, std::int64_t length) {
    return is_invented(phrase, lexicon.text(tokens_of(phrase)).size(), length);
  };
  std::erase_if(phrases,
                [&](const Phrase& phrase) { return invented(phrase, std::ssize(samples)); });
  std::int64_t covered = settle(phrases, reading.text, window, samples, may_resume);
  // What is crowded in before the place to resume at is heard again too.
  while (phrases.size() > 1 && invented(phrases.back(), covered) &&
         phrases.back().start >= least_advance) {
    covered = std::min(covered, phrases.back().start);
    phrases.pop_back();
  }
  Harvest result{.resume = window.begin + covered};
  // What lies beyond belongs to the next window, whose times must not be earlier.
  const Window settled{window.begin, result.resume};
  for (const Phrase& phrase : phrases) {
    if (std::optional<TranscriptSegment> segment = segment_of(lexicon, reading, settled, phrase)) {
      result.segments.push_back(std::move(*segment));
      std::ranges::copy(tokens_of(phrase), std::back_inserter(result.tokens));
    }
  }
  fit_to_speech(result.segments, settled, samples.first(covered));
  return result;
}

}  // namespace kamerton::speech
