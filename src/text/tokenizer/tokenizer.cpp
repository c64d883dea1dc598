#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <array>
#include <iterator>

#include "base/error.h"
#include "base/units.h"
#include "formats/diagnosis.h"
#include "formats/gguf/metadata.h"
#include "text/tokenizer/byte_level_bpe.h"
#include "text/tokenizer/sentence_piece.h"
#include "text/tokenizer/unigram.h"
#include "text/tokenizer/word_piece.h"

namespace kamerton {
namespace {

/// Segmenters count in 32 bits, and normalising can triple a text.
constexpr std::size_t most_text_bytes = std::size_t{1} << 30U;

struct Algorithm {
  std::string_view name;  ///< In `tokenizer.ggml.model`.
  Vocabulary::Unescape unescape;
  std::unique_ptr<const Segmenter> (*make)(const Metadata&, const Vocabulary&);
};

template <typename Implementation>
constexpr Algorithm algorithm(std::string_view name) {
  return {name, &Implementation::unescape,
          [](const Metadata& metadata,
             const Vocabulary& vocabulary) -> std::unique_ptr<const Segmenter> {
            return std::make_unique<Implementation>(metadata, vocabulary);
          }};
}

constexpr std::array algorithms{algorithm<ByteLevelBpe>("gpt2"), algorithm<SentencePiece>("llama"),
                                algorithm<SentencePiece>("gemma4"), algorithm<Unigram>("t5"),
                                algorithm<WordPiece>("bert")};

const Algorithm& find_algorithm(const Metadata& metadata) {
  const auto name = metadata.get<std::string_view>("tokenizer.ggml.model");
  for (const Algorithm& candidate : algorithms) {
    if (candidate.name == name) {
      return candidate;
    }
  }
  throw UnsupportedError(
      "{}: tokenizer.ggml.model is {}; use a model with byte-level BPE (\"gpt2\"), "
      "SentencePiece (\"llama\", \"gemma4\"), Unigram (\"t5\") or WordPiece (\"bert\")",
      metadata.source(), quote(name));
}

std::vector<Token> read_end_tokens(const Metadata& metadata, const Vocabulary& vocabulary) {
  std::vector<Token> tokens = vocabulary.end_markers();
  // In the Harmony format, <|end|> closes one message of a reply and <|return|> the reply.
  const auto piece = [&](Token token) { return vocabulary.piece(token); };
  if (std::ranges::find(tokens, "<|return|>", piece) != tokens.end()) {
    std::erase_if(tokens, [&](Token token) { return piece(token) == "<|end|>"; });
  }
  for (const std::string_view role : {"eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"}) {
    const std::string key = fmt::format("tokenizer.ggml.{}_token_id", role);
    if (const std::optional<Token> token = find_token(metadata, key, vocabulary)) {
      tokens.push_back(*token);
    }
  }
  std::ranges::copy(read_tokens(metadata, "tokenizer.ggml.eos_token_ids", vocabulary),
                    std::back_inserter(tokens));
  std::ranges::sort(tokens);
  tokens.erase(std::ranges::unique(tokens).begin(), tokens.end());
  return tokens;
}

/// Reads whether to add `token`, which must then exist.
bool read_adds(const Metadata& metadata, std::string_view key, std::optional<Token> token,
               bool usually) {
  const bool adds = metadata.get<bool>(key, usually && token);
  if (adds && !token) {
    fail_vocabulary(metadata, key, "is true, but no key names that token");
  }
  return adds;
}

}  // namespace

Tokenizer::Tokenizer(const Metadata& metadata)
    : vocabulary_(std::make_unique<Vocabulary>(metadata, find_algorithm(metadata).unescape)),
      segmenter_(find_algorithm(metadata).make(metadata, *vocabulary_)),
      added_tokens_(*vocabulary_),
      stripper_(metadata, *vocabulary_),
      bos_(find_token(metadata, "tokenizer.ggml.bos_token_id", *vocabulary_)),
      eos_(find_token(metadata, "tokenizer.ggml.eos_token_id", *vocabulary_)),
      end_tokens_(read_end_tokens(metadata, *vocabulary_)),
      suppressed_tokens_(read_tokens(metadata, suppressed_key, *vocabulary_)) {
  if (const std::optional<Frame> frame = segmenter_->frame()) {
    bos_ = frame->first;
    eos_ = frame->last;
    adds_bos_ = adds_eos_ = true;
  } else {
    adds_bos_ =
        read_adds(metadata, "tokenizer.ggml.add_bos_token", bos_, segmenter_->usually_adds_bos());
    adds_eos_ =
        read_adds(metadata, "tokenizer.ggml.add_eos_token", eos_, segmenter_->usually_adds_eos());
    // Older files lack the key. RoBERTa's family is the one that has such an end.
    doubles_separator_ = metadata.get<bool>("tokenizer.ggml.add_sep_token", true) && eos_ &&
                         vocabulary_->piece(*eos_) == "</s>";
  }
}

Tokenizer::Tokenizer(Tokenizer&& other) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&& other) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(const MarkedText& text, Framing framing) const {
  if (text.text().size() > most_text_bytes) {
    throw ArgumentError("cannot tokenize {} of text at once; cut it into parts of at most {}",
                        format_bytes(text.text().size()), format_bytes(most_text_bytes));
  }
  std::vector<Token> tokens = encode_unframed(text);
  if (framing != Framing::none && adds_bos_ && bos_ && (tokens.empty() || tokens.front() != bos_)) {
    tokens.insert(tokens.begin(), *bos_);
  }
  if (framing == Framing::document && adds_eos_ && eos_ &&
      (text.text().empty() || tokens.empty() || tokens.back() != eos_)) {
    tokens.push_back(*eos_);
  }
  return tokens;
}

void Tokenizer::truncate_document(std::vector<Token>& tokens, int most) const {
  if (std::ssize(tokens) > most) {
    const int closing = adds_eos_ ? 1 : 0;
    tokens.erase(tokens.begin() + std::max(most - closing, 0), tokens.end() - closing);
  }
}

std::vector<Token> Tokenizer::encode_unframed(const MarkedText& text) const {
  const std::string_view bytes = text.text();
  std::span<const MarkedText::Range> user_ranges = text.user_ranges();
  std::vector<Token> tokens;
  std::size_t done = 0;
  std::optional<Token> before;
  const auto segment_up_to = [&](std::size_t end, std::optional<Token> after) {
    const std::string_view part = stripper_.between(before, bytes.substr(done, end - done), after);
    if (!part.empty()) {
      segmenter_->segment(part, tokens);
    }
    before = after;
  };
  for (std::size_t position = 0; position < bytes.size(); ++position) {
    if (!added_tokens_.may_start_with(bytes[position])) {
      continue;
    }
    while (!user_ranges.empty() && user_ranges.front().end <= position) {
      user_ranges = user_ranges.subspan(1);
    }
    const std::size_t markup_end =
        user_ranges.empty() ? bytes.size() : std::max(user_ranges.front().begin, position);
    if (const auto added = added_tokens_.match(bytes.substr(position), markup_end - position)) {
      segment_up_to(position, added->token);
      tokens.push_back(added->token);
      done = position + added->spelling.size();
      position = done - 1;
    }
  }
  segment_up_to(bytes.size(), std::nullopt);
  return tokens;
}

std::string Tokenizer::decode(std::span<const Token> tokens, ControlTokens control) const {
  std::string text;
  const SpacePrefix prefix = segmenter_->space_prefix();
  bool at_start = true;
  bool starts_segment = true;
  for (const Token token : tokens) {
    std::string_view bytes = piece(token);
    const bool added = vocabulary_->is_added(token);
    const bool prefixed =
        prefix == SpacePrefix::first ? at_start : prefix == SpacePrefix::each && starts_segment;
    if (prefixed && !added && bytes.starts_with(' ')) {
      bytes.remove_prefix(1);
    }
    starts_segment = added;
    if (control == ControlTokens::show || !is_control(token)) {
      text += bytes;
      at_start = false;
    }
  }
  return text;
}

std::string_view Tokenizer::piece(Token token) const {
  check(token);
  return vocabulary_->piece(token);
}

bool Tokenizer::is_control(Token token) const {
  check(token);
  return vocabulary_->kind(token) == TokenKind::control;
}

std::optional<Token> Tokenizer::find(std::string_view text) const {
  const std::optional<Token> added = added_tokens_.find(text);
  return added ? added : vocabulary_->find(text);
}

bool Tokenizer::ends_generation(Token token) const {
  return std::ranges::binary_search(end_tokens_, token);
}

void Tokenizer::check(Token token) const {
  if (token < 0 || token >= size()) {
    throw ArgumentError("there is no token {}: this model's tokens are 0 to {}", token, size() - 1);
  }
}

}  // namespace kamerton
