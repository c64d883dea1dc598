// Reads tokenizer.model, a protocol buffer. Too few of its fields matter to need a library.

#include <cstring>

#include "base/storage.h"
#include "formats/diagnosis.h"
#include "hub/convert/token_list.h"

namespace kamerton::hub {
namespace {

/// Field numbers from sentencepiece_model.proto.
namespace field {
constexpr std::uint64_t model_piece = 1;
constexpr std::uint64_t model_trainer = 2;
constexpr std::uint64_t model_normalizer = 3;
constexpr std::uint64_t piece_text = 1;
constexpr std::uint64_t piece_score = 2;
constexpr std::uint64_t piece_type = 3;
constexpr std::uint64_t trainer_algorithm = 3;
constexpr std::uint64_t normalizer_rules = 2;
constexpr std::uint64_t normalizer_adds_prefix = 3;
}  // namespace field

constexpr std::uint64_t bpe_algorithm = 2;

struct Field {
  std::uint64_t number = 0;
  std::uint64_t integer = 0;
  std::string_view bytes;
};

class FieldReader {
 public:
  static std::vector<Field> read(std::string_view source, std::string_view message) {
    FieldReader reader(source, message);
    std::vector<Field> fields;
    while (!reader.rest_.empty()) {
      fields.push_back(reader.next());
    }
    return fields;
  }

 private:
  enum WireType : std::uint8_t { variable = 0, fixed64 = 1, sized = 2, fixed32 = 5 };

  FieldReader(std::string_view source, std::string_view message)
      : source_(source), rest_(message) {}

  Field next() {
    const std::uint64_t tag = integer();
    const std::uint64_t number = tag >> 3U;
    switch (tag & 7U) {
      case variable:
        return {number, integer()};
      case fixed64:
        return {number, 0, take(8)};
      case sized:
        return {number, 0, take(integer())};
      case fixed32:
        return {number, 0, take(4)};
      default:
        throw_corrupt(source_, "it is not a SentencePiece model");
    }
  }

  std::uint64_t integer() {
    std::uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<std::uint8_t>(take(1)[0]);
      value |= std::uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) {
        return value;
      }
    }
    throw_corrupt(source_, "it holds an integer of more than 64 bits");
  }

  std::string_view take(std::uint64_t size) {
    if (size > rest_.size()) {
      throw_corrupt(source_, "a field runs past its end");
    }
    const std::string_view bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return bytes;
  }

  std::string_view source_;
  std::string_view rest_;
};

ListedToken read_piece(std::string_view source, std::string_view message) {
  ListedToken token{.kind = TokenKind::normal};
  for (const Field& part : FieldReader::read(source, message)) {
    if (part.number == field::piece_text) {
      token.spelling = part.bytes;
    } else if (part.number == field::piece_score && part.bytes.size() == sizeof token.score) {
      std::memcpy(&token.score, part.bytes.data(), sizeof token.score);
    } else if (part.number == field::piece_type) {
      // GGUF took its token types from SentencePiece.
      if (part.integer < 1 || part.integer > static_cast<std::uint64_t>(TokenKind::byte)) {
        throw_corrupt(source, "a piece has the unknown type {}", part.integer);
      }
      token.kind = static_cast<TokenKind>(part.integer);
    }
  }
  return token;
}

}  // namespace

void read_sentence_piece_model(const std::filesystem::path& path, TokenList& tokens,
                               Metadata& metadata) {
  const std::string source = path.string();
  const auto file = Storage::map(path);
  reject_failed_download(source, file->bytes());
  std::size_t pieces = 0;
  std::string_view trainer;
  std::string_view normalizer;
  for (const Field& part : FieldReader::read(source, as_text(file->bytes()))) {
    if (part.number == field::model_piece) {
      if (pieces == tokens.size()) {
        throw FileError("{} has more tokens than the model's {}; use the model's own tokenizer",
                        source, tokens.size());
      }
      tokens[pieces++] = read_piece(source, part.bytes);
    } else if (part.number == field::model_trainer) {
      trainer = part.bytes;
    } else if (part.number == field::model_normalizer) {
      normalizer = part.bytes;
    }
  }
  if (trainer.empty()) {
    throw_corrupt(source, "it ends after {} pieces, without its settings", pieces);
  }

  bool is_bpe = false;
  for (const Field& part : FieldReader::read(source, trainer)) {
    is_bpe |= part.number == field::trainer_algorithm && part.integer == bpe_algorithm;
  }
  bool rewrites_text = false;
  bool adds_prefix = true;
  for (const Field& part : FieldReader::read(source, normalizer)) {
    rewrites_text |= part.number == field::normalizer_rules && !part.bytes.empty();
    adds_prefix &= part.number != field::normalizer_adds_prefix || part.integer != 0;
  }
  if (!is_bpe || rewrites_text) {
    throw UnsupportedError("{} {}, which Kamerton cannot convert; choose another model", source,
                           is_bpe ? "normalises the text" : "is not a BPE model");
  }
  metadata.set("tokenizer.ggml.model", "llama");
  metadata.set("tokenizer.ggml.add_space_prefix", adds_prefix);
}

}  // namespace kamerton::hub
