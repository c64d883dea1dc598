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

using Letter = utf8proc_int32_t;

/// A longer word is unknown.
constexpr int most_letters = 100;
constexpr Letter replacement = 0xFFFD;

/// Removes the first letter of `text`, or one byte that starts none.
Letter take_letter(std::string_view& text) {
  const std::size_t length = utf8_letter_length(text);
  Letter letter = replacement;
  if (length > 0) {
    utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                     static_cast<utf8proc_ssize_t>(length), &letter);
  }
  text.remove_prefix(std::max<std::size_t>(length, 1));
  return letter;
}

void append_letter(Letter letter, std::string& text) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(letter, bytes.data()));
}

bool is_space(Letter letter) {
  return letter == '\t' || letter == '\n' || letter == '\r' ||
         *utf8proc_category_string(letter) == 'Z';
}

bool is_dropped(Letter letter) {
  const utf8proc_category_t category = utf8proc_category(letter);
  return letter == replacement || category == UTF8PROC_CATEGORY_CC ||
         category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_CO;
}

/// Punctuation, ASCII's symbols and ideographs are words by themselves.
bool stands_alone(Letter letter) {
  constexpr auto ideographs = std::to_array<std::pair<Letter, Letter>>({{0x3400, 0x4DBF},
                                                                        {0x4E00, 0x9FFF},
                                                                        {0xF900, 0xFAFF},
                                                                        {0x20000, 0x2A6DF},
                                                                        {0x2A700, 0x2B81F},
                                                                        {0x2B920, 0x2CEAF},
                                                                        {0x2F800, 0x2FA1F}});
  const char category = *utf8proc_category_string(letter);
  return category == 'P' || (category == 'S' && letter < 0x80) ||
         std::ranges::any_of(ideographs, [&](const auto& range) {
           return range.first <= letter && letter <= range.second;
         });
}

using Parts = std::array<Letter, 8>;

/// What a letter becomes, which is held in `parts`.
std::span<const Letter> normalise(Letter letter, bool strips_accents, bool lowers_case,
                                  Parts& parts) {
  constexpr Letter dotted_capital_i = 0x130;
  parts = {letter};
  std::span<Letter> letters(parts.data(), 1);
  if (strips_accents) {
    const auto count = utf8proc_decompose_char(letter, parts.data(), std::ssize(parts),
                                               UTF8PROC_DECOMPOSE, nullptr);
    KAMERTON_ASSERT(count >= 0 && count <= std::ssize(parts));
    letters = {parts.begin(), std::remove_if(parts.begin(), parts.begin() + count, [](Letter part) {
                 return utf8proc_category(part) == UTF8PROC_CATEGORY_MN;
               })};
  } else if (lowers_case && letter == dotted_capital_i) {
    // The only letter whose lower case is two.
    parts = {'i', 0x307};
    letters = {parts.data(), 2};
  }
  if (lowers_case) {
    std::ranges::transform(letters, letters.begin(), utf8proc_tolower);
  }
  return letters;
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
  int letters = 0;
  const auto end_word = [&] {
    if (letters > most_letters) {
      tokens.push_back(unknown_);
    } else if (letters > 0) {
      cover(word, tokens);
    }
    word.resize(1);
    letters = 0;
  };
  Parts parts{};
  while (!text.empty()) {
    const Letter written = take_letter(text);
    if (is_space(written)) {
      end_word();
      continue;
    }
    if (is_dropped(written)) {
      continue;
    }
    for (const Letter letter : normalise(written, strips_accents_, lowers_case_, parts)) {
      const bool alone = stands_alone(letter);
      if (alone) {
        end_word();
      }
      if (++letters <= most_letters) {
        append_letter(letter, word);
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
