#include "text/tokenizer/byte_level_bpe.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <optional>

#include "base/error.h"
#include "base/log.h"
#include "formats/diagnosis.h"
#include "formats/gguf/metadata.h"

namespace kamerton {
namespace {

/// The byte that each code point stands for, or -1. Printable bytes stand for themselves, and the
/// other 68 take the code points from U+0100 on.
constexpr auto alphabet = [] {
  std::array<std::int16_t, 256 + 68> bytes{};
  bytes.fill(-1);
  std::size_t next = 256;
  for (std::int16_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[visible ? static_cast<std::size_t>(byte) : next++] = byte;
  }
  return bytes;
}();

PreTokenizerRules read_rules(const Metadata& metadata) {
  const auto name = metadata.get<std::string_view>("tokenizer.ggml.pre", "default");
  const PreTokenizerRules* rules = find_pre_tokenizer_rules(name);
  if (rules == nullptr) {
    throw UnsupportedError(
        "{}: tokenizer.ggml.pre is {}, a pre-tokenizer that Kamerton does not have; "
        "choose a model with one that docs/guide/models.md lists",
        metadata.source(), quote(name));
  }
  if (name == "default") {
    log::warning(
        "{} does not name its pre-tokenizer, so text may be cut differently than in training; "
        "run `kamerton convert` on its checkpoint",
        metadata.source());
  }
  PreTokenizerRules result = *rules;
  result.nfc = metadata.get<bool>("tokenizer.ggml.normalizer.nfc", result.nfc);
  return result;
}

}  // namespace

void ByteLevelBpe::unescape(std::string_view spelling, std::string& bytes) {
  const std::size_t start = bytes.size();
  for (std::size_t index = 0; index < spelling.size(); ++index) {
    std::size_t code_point = static_cast<unsigned char>(spelling[index]);
    if (code_point >= 0x80) {
      const bool two_bytes = code_point >> 5U == 0b110 && index + 1 < spelling.size();
      code_point = two_bytes ? (code_point & 0x1FU) << 6U |
                                   (static_cast<unsigned char>(spelling[++index]) & 0x3FU)
                             : alphabet.size();
    }
    if (code_point >= alphabet.size() || alphabet[code_point] < 0) {
      // A token that was added later and is spelled as plain text.
      bytes.resize(start);
      bytes += spelling;
      return;
    }
    bytes += static_cast<char>(alphabet[code_point]);
  }
}

ByteLevelBpe::ByteLevelBpe(const Metadata& metadata, const Vocabulary& vocabulary)
    : vocabulary_(vocabulary),
      rules_(read_rules(metadata)),
      pre_tokenizer_(rules_),
      merges_(metadata, vocabulary, unescape) {
  for (std::size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    const auto code_point = static_cast<char>(byte);
    byte_tokens_[byte] = vocabulary.find({&code_point, 1}).value_or(-1);
  }
}

bool ByteLevelBpe::has_token(char byte) const {
  return byte_tokens_[static_cast<unsigned char>(byte)] >= 0;
}

void ByteLevelBpe::segment(std::string_view text, std::vector<Token>& tokens) const {
  PairMerger merger;
  const auto is_known = [this](char byte) { return has_token(byte); };
  pre_tokenizer_.split(text, [&](std::string_view word) {
    if (const auto token = rules_.ignore_merges ? vocabulary_.find(word) : std::nullopt) {
      tokens.push_back(*token);
    } else if (std::ranges::all_of(word, is_known)) {
      merge_word(word, merger, tokens);
    } else {
      // SmolLM2, for one, lacks a few bytes, and was trained with them left out.
      if (!warned_.exchange(true)) {
        log::warning("leaving out bytes that the model has no token for, such as 0x{:02X}",
                     static_cast<unsigned char>(*std::ranges::find_if_not(word, is_known)));
      }
      std::string known;
      std::ranges::copy_if(word, std::back_inserter(known), is_known);
      merge_word(known, merger, tokens);
    }
  });
}

void ByteLevelBpe::merge_word(std::string_view word, PairMerger& merger,
                              std::vector<Token>& tokens) const {
  for (const char byte : word) {
    merger.add(1, byte_tokens_[static_cast<unsigned char>(byte)]);
  }
  merger.merge(word, std::bind_front(&MergeTable::find, &merges_),
               [&](std::string_view /*bytes*/, Token token) { tokens.push_back(token); });
}

}  // namespace kamerton
