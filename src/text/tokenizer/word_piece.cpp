#include "text/tokenizer/word_piece.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <span>

#include "base/error.h"
#include "base/utf8.h"
#include "formats/gguf/metadata.h"
#include "text/tokenizer/sentence_piece.h"

namespace kamerton {
namespace {

using CodePoint = utf8proc_int32_t;

/// A longer word is unknown.
constexpr int most_code_points = 100;
constexpr CodePoint replacement = 0xFFFD;

/// Removes the first code point of `text`, or one byte that starts none.
CodePoint take_code_point(std::string_view& text) {
  const std::size_t length = utf8_code_point_length(text);
  CodePoint code_point = replacement;
  if (length > 0) {
    utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                     static_cast<utf8proc_ssize_t>(length), &code_point);
  }
  text.remove_prefix(std::max<std::size_t>(length, 1));
  return code_point;
}

void append_code_point(CodePoint code_point, std::string& text) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code_point, bytes.data()));
}

bool is_space(CodePoint code_point) {
  return code_point == '\t' || code_point == '\n' || code_point == '\r' ||
         *utf8proc_category_string(code_point) == 'Z';
}

bool is_dropped(CodePoint code_point) {
  const utf8proc_category_t category = utf8proc_category(code_point);
  return code_point == replacement || category == UTF8PROC_CATEGORY_CC ||
         category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_CO;
}

/// Punctuation, ASCII's symbols and ideographs are words by themselves.
bool stands_alone(CodePoint code_point) {
  constexpr auto ideographs = std::to_array<std::pair<CodePoint, CodePoint>>({{0x3400, 0x4DBF},
                                                                              {0x4E00, 0x9FFF},
                                                                              {0xF900, 0xFAFF},
                                                                              {0x20000, 0x2A6DF},
                                                                              {0x2A700, 0x2B81F},
                                                                              {0x2B920, 0x2CEAF},
                                                                              {0x2F800, 0x2FA1F}});
  const char category = *utf8proc_category_string(code_point);
  return category == 'P' || (category == 'S' && code_point < 0x80) ||
         std::ranges::any_of(ideographs, [&](const auto& range) {
           return range.first <= code_point && code_point <= range.second;
         });
}

using Parts = std::array<CodePoint, 8>;

/// What a code point becomes, which is held in `parts`.
std::span<const CodePoint> normalise(CodePoint code_point, bool strips_accents, bool lowers_case,
                                     Parts& parts) {
  constexpr CodePoint dotted_capital_i = 0x130;
  parts = {code_point};
  std::span<CodePoint> code_points(parts.data(), 1);
  if (strips_accents) {
    const auto count = utf8proc_decompose_char(code_point, parts.data(), std::ssize(parts),
                                               UTF8PROC_DECOMPOSE, nullptr);
    KAMERTON_ASSERT(count >= 0 && count <= std::ssize(parts));
    code_points = {parts.begin(),
                   std::remove_if(parts.begin(), parts.begin() + count, [](CodePoint part) {
                     return utf8proc_category(part) == UTF8PROC_CATEGORY_MN;
                   })};
  } else if (lowers_case && code_point == dotted_capital_i) {
    // The only code point whose lower case is two.
    parts = {'i', 0x307};
    code_points = {parts.data(), 2};
  }
  if (lowers_case) {
    std::ranges::transform(code_points, code_points.begin(), utf8proc_tolower);
  }
  return code_points;
}

/// The token that the first present key names, or else the one at BERT's usual id.
Token read_token(const Metadata& metadata, const Vocabulary& vocabulary,
                 std::initializer_list<std::string_view> roles, Token usual) {
  std::string key;
  for (const std::string_view role : roles) {
    key = fmt::format("tokenizer.ggml.{}_token_id", role);
    if (const std::optional<Token> token = find_token(metadata, key, vocabulary)) {
      return *token;
    }
  }
  if (usual >= vocabulary.size()) {
    fail_vocabulary(metadata, key, "is absent");
  }
  return usual;
}

}  // namespace

void WordPiece::unescape(std::string_view spelling, std::string& bytes) {
  SentencePiece::unescape(spelling, bytes);
}

WordPiece::WordPiece(const Metadata& metadata, const Vocabulary& vocabulary)
    : vocabulary_(vocabulary),
      lowers_case_(metadata.get<bool>("tokenizer.ggml.normalizer.lowercase", true)),
      strips_accents_(metadata.get<bool>("tokenizer.ggml.normalizer.strip_accents", lowers_case_)),
      unknown_(read_token(metadata, vocabulary, {"unknown"}, 100)),
      // GGUF's own spelling.
      frame_{read_token(metadata, vocabulary, {"cls", "bos"}, 101),
             read_token(metadata, vocabulary, {"seperator", "eos"}, 102)} {}

void WordPiece::segment(std::string_view text, std::vector<Token>& tokens) const {
  std::string word = " ";
  int code_points = 0;
  const auto end_word = [&] {
    if (code_points > most_code_points) {
      tokens.push_back(unknown_);
    } else if (code_points > 0) {
      cover(word, tokens);
    }
    word.resize(1);
    code_points = 0;
  };
  Parts parts{};
  while (!text.empty()) {
    const CodePoint written = take_code_point(text);
    if (is_space(written)) {
      end_word();
      continue;
    }
    if (is_dropped(written)) {
      continue;
    }
    for (const CodePoint code_point : normalise(written, strips_accents_, lowers_case_, parts)) {
      const bool alone = stands_alone(code_point);
      if (alone) {
        end_word();
      }
      if (++code_points <= most_code_points) {
        append_code_point(code_point, word);
      }
      if (alone) {
        end_word();
      }
    }
  }
  end_word();
}

void WordPiece::cover(std::string_view word, std::vector<Token>& tokens) const {
  const std::size_t before = tokens.size();
  while (!word.empty()) {
    const std::size_t shortest = word.starts_with(' ') ? 2 : 1;
    std::size_t length = word.size();
    std::optional<Token> token = vocabulary_.find(word);
    while (!token && length > shortest) {
      token = vocabulary_.find(word.substr(0, --length));
    }
    if (!token) {
      tokens.resize(before);
      tokens.push_back(unknown_);
      return;
    }
    tokens.push_back(*token);
    word.remove_prefix(length);
  }
}

}  // namespace kamerton
