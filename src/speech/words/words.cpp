#include "speech/words/words.h"

#include <unicode/brkiter.h>
#include <unicode/uchar.h>
#include <unicode/unistr.h>
#include <unicode/utext.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"

namespace kamerton::speech {
namespace {

/// A voice detector leaves out silences, so the model may run a segment across a long one.
constexpr std::int64_t longest_pause_ms = 1500;

bool continues_letter(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80;
}

std::string bytes_of(std::span<const TranscriptToken> tokens) {
  std::string bytes;
  for (const TranscriptToken& token : tokens) {
    bytes += token.text;
  }
  return bytes;
}

/// Says where in a text a word may start.
class WordStarts {
 public:
  explicit WordStarts(const std::string& text) {
    UErrorCode status = U_ZERO_ERROR;
    text_.adoptInstead(utext_openUTF8(nullptr, text.data(), std::ssize(text), &status));
    boundaries_.reset(icu::BreakIterator::createWordInstance(icu::Locale::getRoot(), status));
    if (boundaries_) {
      boundaries_->setText(text_.getAlias(), status);
    }
    if (U_FAILURE(status) != 0) {
      throw ResourceError("ICU cannot find words: {}; install its data", u_errorName(status));
    }
  }

  [[nodiscard]] bool at(std::int32_t offset) const {
    const UChar32 before = utext_previous32From(text_.getAlias(), offset);
    const UChar32 after = utext_char32At(text_.getAlias(), offset);
    if (after == ' ' || before == ' ') {
      return after == ' ';
    }
    const bool unspaced = is_unspaced(before) || is_unspaced(after);
    return unspaced && !opens(before) && (opens(after) || u_isalnum(after) != 0) &&
           boundaries_->isBoundary(offset) != 0;
  }

  /// Whether the bytes [first, end) have a letter or a digit.
  [[nodiscard]] bool says_something(std::int32_t first, std::int32_t end) const {
    for (std::int32_t offset = first; offset < end; ++offset) {
      if (u_isalnum(utext_char32At(text_.getAlias(), offset)) != 0) {
        return true;
      }
    }
    return false;
  }

 private:
  /// Chinese and Japanese with their punctuation, and the scripts of South-East Asia.
  static bool is_unspaced(UChar32 letter) {
    const int kind = u_getIntPropertyValue(letter, UCHAR_LINE_BREAK);
    const int width = u_getIntPropertyValue(letter, UCHAR_EAST_ASIAN_WIDTH);
    const bool korean = kind == U_LB_H2 || kind == U_LB_H3;
    return kind == U_LB_COMPLEX_CONTEXT ||
           (!korean && (width == U_EA_WIDE || width == U_EA_FULLWIDTH));
  }

  static bool opens(UChar32 letter) {
    return (U_GET_GC_MASK(letter) & (U_GC_PS_MASK | U_GC_PI_MASK)) != 0;
  }

  icu::LocalUTextPointer text_;
  std::unique_ptr<icu::BreakIterator> boundaries_;
};

TranscriptWord word_of(std::span<const TranscriptToken> tokens) {
  TranscriptWord word{.start_ms = tokens.front().start_ms,
                      .end_ms = tokens.back().end_ms,
                      .text = repair_utf8(bytes_of(tokens)),
                      .tokens = tokens.size()};
  for (const TranscriptToken& token : tokens) {
    word.probability += token.probability / static_cast<float>(tokens.size());
  }
  return word;
}

/// The tokens that a part of a segment may start at, and then their number.
std::vector<std::size_t> places_to_cut(const TranscriptSegment& segment, bool within_words) {
  std::vector<std::size_t> places;
  std::size_t index = 0;
  for (const TranscriptWord& word : segment.words) {
    places.push_back(index);
    for (const std::size_t end = index++ + word.tokens; index < end; ++index) {
      const std::string& text = segment.tokens[index].text;
      const bool after_space = segment.tokens[index - 1].text == " ";
      if (within_words && !text.empty() && !continues_letter(text.front()) && !after_space) {
        places.push_back(index);
      }
    }
  }
  places.push_back(index);
  return places;
}

/// Whether tokens that end with those from `last` on are too many for one segment.
bool overflows(std::span<const TranscriptToken> tokens, std::size_t last,
               const TranscribeOptions& options) {
  const std::string bytes = bytes_of(tokens);
  const auto letters = std::ssize(bytes) - std::ranges::count_if(bytes, continues_letter);
  if (options.max_length > 0 && letters > options.max_length) {
    return true;
  }
  const double seconds = static_cast<double>(tokens.back().end_ms - tokens.front().start_ms) / 1000;
  return options.vad.enabled &&
         (seconds > options.vad.max_speech_seconds ||
          tokens[last].start_ms - tokens[last - 1].end_ms > longest_pause_ms);
}

}  // namespace

std::vector<TranscriptWord> find_words(std::span<const TranscriptToken> tokens) {
  if (tokens.empty()) {
    return {};
  }
  const std::string text = bytes_of(tokens);
  const WordStarts starts(text);
  // From the end, so that punctuation is known for what it is when its start is reached.
  std::vector<std::size_t> firsts{tokens.size()};
  auto offset = static_cast<std::int32_t>(text.size());
  for (std::int32_t end = offset; const TranscriptToken& token : std::views::reverse(tokens)) {
    offset -= static_cast<std::int32_t>(token.text.size());
    if (!continues_letter(text[offset]) && starts.says_something(0, offset) && starts.at(offset) &&
        starts.says_something(offset, std::exchange(end, offset))) {
      firsts.push_back(&token - tokens.data());
    }
  }
  std::vector<TranscriptWord> words;
  for (std::size_t first = 0; const std::size_t end : std::views::reverse(firsts)) {
    words.push_back(word_of(tokens.subspan(first, end - first)));
    first = end;
  }
  return words;
}

std::string_view without_punctuation(std::string_view word) {
  std::optional<std::size_t> first;
  std::size_t end = 0;
  for (std::size_t offset = 0, length = 0; offset < word.size(); offset += length) {
    length = std::max<std::size_t>(utf8_code_point_length(word.substr(offset)), 1);
    const UChar32 letter = icu::UnicodeString::fromUTF8(word.substr(offset, length)).char32At(0);
    const bool sign = letter == '%' || letter == '#' || letter == '@' || letter == '&';
    if (sign || (u_ispunct(letter) == 0 && u_isspace(letter) == 0)) {
      first = first.value_or(offset);
      end = offset + length;
    }
  }
  return first ? word.substr(*first, end - *first) : word;
}

void follow_words(TranscriptSegment& segment) {
  std::span<TranscriptToken> rest = segment.tokens;
  for (const TranscriptWord& word : segment.words) {
    const std::span<TranscriptToken> own = rest.first(word.tokens);
    for (TranscriptToken& token : own) {
      token.start_ms = std::clamp(token.start_ms, word.start_ms, word.end_ms);
      token.end_ms = std::clamp(token.end_ms, word.start_ms, word.end_ms);
    }
    own.front().start_ms = word.start_ms;
    own.back().end_ms = word.end_ms;
    rest = rest.subspan(word.tokens);
  }
  segment.start_ms = segment.words.front().start_ms;
  segment.end_ms = segment.words.back().end_ms;
}

TranscriptSegment slice(const TranscriptSegment& segment, std::size_t first, std::size_t end) {
  const std::span<const TranscriptToken> tokens = segment.tokens;
  const auto kept = tokens.subspan(first, end - first);
  TranscriptSegment part = segment;
  part.text = repair_utf8(bytes_of(kept));
  part.tokens.assign(kept.begin(), kept.end());
  part.words.clear();
  for (std::size_t index = 0; const TranscriptWord& word : segment.words) {
    const std::size_t from = std::max(index, first);
    index += word.tokens;
    if (const std::size_t to = std::min(index, end); from < to) {
      part.words.push_back(word_of(tokens.subspan(from, to - from)));
    }
  }
  follow_words(part);
  return part;
}

std::vector<TranscriptSegment> wrap(const TranscriptSegment& segment,
                                    const TranscribeOptions& options) {
  if (segment.words.empty()) {
    return {segment};
  }
  const std::vector<std::size_t> places =
      places_to_cut(segment, options.max_length > 0 && !options.split_on_word);
  std::vector<TranscriptSegment> parts;
  std::size_t first = 0;
  for (std::size_t index = 1; index + 1 < places.size(); ++index) {
    const auto longer = std::span(segment.tokens).subspan(first, places[index + 1] - first);
    if (overflows(longer, places[index] - first, options)) {
      parts.push_back(slice(segment, first, places[index]));
      first = places[index];
    }
  }
  parts.push_back(slice(segment, first, segment.tokens.size()));
  return parts;
}

}  // namespace kamerton::speech
