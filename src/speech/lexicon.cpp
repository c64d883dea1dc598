#include "speech/lexicon.h"

#include "base/error.h"
#include "formats/whisper_bin.h"
#include "text/tokenizer/byte_level_bpe.h"

namespace kamerton::speech {
namespace {

constexpr int english_vocabulary = 51864;
constexpr int timestamps = 1501;

Vocabulary read_vocabulary(const Metadata& metadata) {
  const Vocabulary::Unescape copy = [](std::string_view spelling, std::string& bytes) {
    bytes += spelling;
  };
  const bool raw = metadata.get<std::string_view>("tokenizer.ggml.model") == raw_tokens;
  return {metadata, raw ? copy : ByteLevelBpe::unescape};
}

}  // namespace

SpecialTokens::SpecialTokens(int vocabulary)
    : multilingual(vocabulary > english_vocabulary),
      end(multilingual ? 50257 : 50256),
      start(end + 1),
      first_language(end + 2),
      translate(vocabulary - timestamps - 6),
      transcribe(translate + 1),
      previous_text(translate + 3),
      no_speech(translate + 4),
      no_timestamps(translate + 5),
      first_timestamp(translate + 6),
      size(vocabulary) {}

Lexicon::Lexicon(const Metadata& metadata, int vocabulary)
    : specials_(vocabulary),
      vocabulary_(read_vocabulary(metadata)),
      pre_tokenizer_(*find_pre_tokenizer_rules("gpt-2")) {
  constexpr std::string_view key = "tokenizer.ggml.tokens";
  if (vocabulary_.size() < specials_.end) {
    fail_vocabulary(
        metadata, key,
        fmt::format("has {} tokens, and text needs {}", vocabulary_.size(), specials_.end));
  }
}

std::vector<Token> Lexicon::encode(std::string_view text) const {
  const auto find_merge = [&](std::string_view bytes, std::size_t /*left_length*/) {
    const Token token = vocabulary_.find(bytes).value_or(specials_.end);
    return specials_.is_text(token) ? Merge{static_cast<std::uint32_t>(token), token} : Merge{};
  };
  std::vector<Token> tokens;
  PairMerger merger;
  pre_tokenizer_.split(text, [&](std::string_view word) {
    for (const char& byte : word) {
      const Merge alone = find_merge({&byte, 1}, 0);
      if (alone.rank == Merge::never) {
        throw ArgumentError("the model has no token for the prompt's byte 0x{:02X}; leave it out",
                            static_cast<unsigned char>(byte));
      }
      merger.add(1, alone.token);
    }
    merger.merge(word, find_merge,
                 [&](std::string_view /*bytes*/, Token token) { tokens.push_back(token); });
  });
  return tokens;
}

std::string_view Lexicon::piece(Token token) const {
  return specials_.is_text(token) ? vocabulary_.piece(token) : std::string_view();
}

std::string Lexicon::text(std::span<const Token> tokens) const {
  std::string bytes;
  for (const Token token : tokens) {
    bytes += piece(token);
  }
  return bytes;
}

std::vector<Token> Lexicon::non_speech_tokens() const {
  constexpr std::string_view marks = "\"#()*+/:;<=>@[\\]^_`{|}~";
  std::vector<Token> tokens;
  for (Token token = 0; token < specials_.end; ++token) {
    std::string_view bytes = piece(token);
    const bool dash_or_quote = bytes == " -" || bytes == " '";
    bytes.remove_prefix(bytes.starts_with(' ') ? 1 : 0);
    // U+2640 to U+267F hold the musical notes, and the last two are corner brackets.
    if (dash_or_quote || bytes.find_first_of(marks) == 0 || bytes.starts_with("--") ||
        bytes.starts_with("\xE2\x99") || bytes == "「" || bytes == "『") {
      tokens.push_back(token);
    }
  }
  return tokens;
}

}  // namespace kamerton::speech
