#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "formats/gguf/metadata.h"
#include "formats/json_view.h"
#include "text/tokenizer/vocabulary.h"

namespace kamerton::hub {

/// An entry of GGUF's three token arrays.
struct ListedToken {
  std::string spelling;
  TokenKind kind = TokenKind::unused;
  float score = 0;
};

/// One entry for each row of the embedding table. Those that no file names stay unused.
using TokenList = std::vector<ListedToken>;

/// The entry that a token id in a JSON file refers to.
inline ListedToken& token_at(TokenList& tokens, const JsonView& id) {
  return tokens[id.integer(0, std::ssize(tokens) - 1)];
}

/// Whether tokenizer.json spells bytes as GPT-2 does.
bool is_byte_level(const JsonView& tokenizer);

bool is_word_piece(const JsonView& tokenizer);
bool is_unigram(const JsonView& tokenizer);

/// Sets the keys for a Metaspace step, if tokenizer.json has one.
void read_metaspace(const JsonView& tokenizer, Metadata& metadata);

/// Each of these fills `tokens` and sets the keys that name the algorithm and its rules.
void read_byte_level_json(const JsonView& tokenizer, TokenList& tokens, Metadata& metadata);
void read_word_piece_json(const JsonView& tokenizer, TokenList& tokens, Metadata& metadata);
void read_unigram_json(const JsonView& tokenizer, TokenList& tokens, Metadata& metadata);
void read_sentence_piece_json(const JsonView& tokenizer, TokenList& tokens, Metadata& metadata);
void read_sentence_piece_model(const std::filesystem::path& path, TokenList& tokens,
                               Metadata& metadata);
/// As `read_sentence_piece_json`, but it keeps the merges, as Gemma 4's files do.
void read_merged_pieces_json(const JsonView& tokenizer, TokenList& tokens, Metadata& metadata);

}  // namespace kamerton::hub
