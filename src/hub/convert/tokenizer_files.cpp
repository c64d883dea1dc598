#include "hub/convert/tokenizer_files.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/text_encoding.h"
#include "hub/convert/token_list.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::hub {
namespace {

namespace fs = std::filesystem;

/// Each generation of `transformers` has kept the same facts in different files.
struct TokenizerFiles {
  explicit TokenizerFiles(const fs::path& folder)
      : tokenizer(JsonView::read_optional(folder / "tokenizer.json")),
        settings(JsonView::read_optional(folder / "tokenizer_config.json")),
        special_tokens(JsonView::read_optional(folder / "special_tokens_map.json")),
        added_tokens(JsonView::read_optional(folder / "added_tokens.json")) {}

  JsonView tokenizer;
  JsonView settings;
  JsonView special_tokens;
  JsonView added_tokens;
};

/// Makes `token` one that is matched whole, before any merging.
void mark_added(ListedToken& token, std::string_view spelling, bool special) {
  // Qwen leaves markers such as <|fim_prefix|> unflagged, yet a user's text must not become one.
  special |= (spelling.starts_with("<|") && spelling.ends_with("|>")) ||
             (spelling.starts_with("<｜") && spelling.ends_with("｜>"));
  token.spelling = spelling;
  if (token.kind != TokenKind::unknown && token.kind != TokenKind::control &&
      token.kind != TokenKind::byte) {
    token.kind = special ? TokenKind::control : TokenKind::user_defined;
  }
}

void read_added_tokens(const TokenizerFiles& files, TokenList& tokens) {
  for (const auto& [spelling, id] : files.added_tokens.members()) {
    mark_added(token_at(tokens, id), spelling, false);
  }
  for (const JsonView& added : files.tokenizer["added_tokens"].items()) {
    mark_added(token_at(tokens, added["id"]), added["content"].text(),
               added["special"].flag_or(false));
  }
  for (const auto& [key, added] : files.settings["added_tokens_decoder"].members()) {
    std::size_t id = tokens.size();
    std::from_chars(key.data(), key.data() + key.size(), id);
    if (id >= tokens.size()) {
      added.reject(fmt::format("a token with an id below {}", tokens.size()));
    }
    mark_added(tokens[id], added["content"].text(), added["special"].flag_or(false));
  }
}

/// The ids in a setting that is null, an id or a list of them. Some files write "none" as -1.
std::vector<std::uint32_t> read_ids(const JsonView& value, const TokenList& tokens) {
  std::vector<std::uint32_t> ids;
  for (const JsonView& item : value.is_list() || !value ? value.items() : std::vector{value}) {
    if (const std::int64_t id = item.integer(-1, std::ssize(tokens) - 1); id >= 0) {
      ids.push_back(static_cast<std::uint32_t>(id));
    }
  }
  return ids;
}

/// The token for `role`, such as "bos": by its spelling in the tokenizer's files, or else by its
/// id.
std::optional<std::uint32_t> find_special(std::string_view role, const TokenizerFiles& files,
                                          const JsonView& config, const TokenList& tokens) {
  const std::string key = fmt::format("{}_token", role);
  if (const JsonView named = files.settings[key].or_else(files.special_tokens[key])) {
    const std::string_view spelling = named.is_text() ? named.text() : named["content"].text();
    const auto found = std::ranges::find(tokens, spelling, &ListedToken::spelling);
    if (found != tokens.end()) {
      return static_cast<std::uint32_t>(found - tokens.begin());
    }
  }
  const std::vector<std::uint32_t> ids = read_ids(config[key + "_id"], tokens);
  return ids.empty() ? std::nullopt : std::optional(ids.front());
}

struct AddedEnds {
  bool bos = false;
  bool eos = false;
};

AddedEnds read_added_ends(const TokenizerFiles& files) {
  // Without tokenizer.json the tokenizer is Llama's, which starts every text with BOS.
  AddedEnds adds{.bos = !files.tokenizer};
  const JsonView stage = files.tokenizer["post_processor"];
  for (const JsonView& step :
       stage["processors"] ? stage["processors"].items() : std::vector{stage}) {
    if (const std::vector<JsonView> parts = step["single"].items(); parts.size() > 1) {
      adds.bos = static_cast<bool>(parts.front()["SpecialToken"]);
      adds.eos = static_cast<bool>(parts.back()["SpecialToken"]);
    }
  }
  return {files.settings["add_bos_token"].flag_or(adds.bos),
          files.settings["add_eos_token"].flag_or(adds.eos)};
}

void convert_special_tokens(const TokenizerFiles& files, const JsonView& config,
                            const JsonView& generation, TokenList& tokens, Metadata& metadata) {
  const auto convert = [&](std::string_view role, std::string_view gguf_role) {
    const std::optional<std::uint32_t> id = find_special(role, files, config, tokens);
    if (id) {
      metadata.set(fmt::format("tokenizer.ggml.{}_token_id", gguf_role), *id);
      if (tokens[*id].kind == TokenKind::user_defined) {
        tokens[*id].kind = TokenKind::control;
      }
    }
    return id.has_value();
  };
  const AddedEnds adds = read_added_ends(files);
  const bool word_piece = is_word_piece(files.tokenizer);
  metadata.set("tokenizer.ggml.add_bos_token",
               convert(word_piece ? "cls" : "bos", "bos") && adds.bos);
  metadata.set("tokenizer.ggml.add_eos_token",
               convert(word_piece ? "sep" : "eos", "eos") && adds.eos);
  if (word_piece) {
    convert("sep", "seperator");
    convert("mask", "mask");
  }
  convert("unk", "unknown");
  convert("pad", "padding");
  const auto ends = read_ids(generation["eos_token_id"].or_else(config["eos_token_id"]), tokens);
  if (!ends.empty()) {
    metadata.set_array("tokenizer.ggml.eos_token_ids", ends);
  }
}

void convert_chat_templates(const fs::path& folder, const JsonView& settings, Metadata& metadata) {
  const std::string key = "tokenizer.chat_template";
  if (const fs::path path = folder / "chat_template.jinja"; !is_absent(path)) {
    const auto file = Storage::map(path);
    reject_failed_download(path.string(), file->bytes());
    metadata.set(key, decode_text(as_text(file->bytes()), path.string()));
    return;
  }
  const JsonView templates = settings["chat_template"].or_else(
      JsonView::read_optional(folder / "chat_template.json")["chat_template"]);
  if (templates.is_text()) {
    metadata.set(key, templates.text());
    return;
  }
  std::vector<std::string_view> other_names;
  for (const JsonView& named : templates.items()) {
    const std::string_view name = named["name"].text();
    if (name == "default") {
      metadata.set(key, named["template"].text());
    } else {
      metadata.set(fmt::format("{}.{}", key, name), named["template"].text());
      other_names.push_back(name);
    }
  }
  if (!other_names.empty()) {
    metadata.set_array("tokenizer.chat_templates", other_names);
  }
}

/// SentencePiece spells a space as U+2581, but GGUF's added tokens are plain text.
std::string with_plain_spaces(std::string spelling) {
  constexpr std::string_view mark = "\xE2\x96\x81";
  for (std::size_t at = spelling.find(mark); at != std::string::npos;
       at = spelling.find(mark, at)) {
    spelling.replace(at, mark.size(), " ");
  }
  return spelling;
}

void set_token_arrays(const TokenList& tokens, bool is_sentence_piece, Metadata& metadata) {
  std::vector<std::string> spellings;
  std::vector<std::int32_t> kinds;
  std::vector<float> scores;
  for (const ListedToken& token : tokens) {
    if (token.spelling.empty()) {
      spellings.push_back(fmt::format("[PAD{}]", spellings.size()));
    } else if (is_sentence_piece && token.kind == TokenKind::user_defined) {
      spellings.push_back(with_plain_spaces(token.spelling));
    } else {
      spellings.push_back(token.spelling);
    }
    kinds.push_back(static_cast<std::int32_t>(token.kind));
    scores.push_back(token.score);
  }
  metadata.set_array("tokenizer.ggml.tokens", spellings);
  metadata.set_array("tokenizer.ggml.token_type", kinds);
  if (is_sentence_piece) {
    metadata.set_array("tokenizer.ggml.scores", scores);
  }
}

}  // namespace

void convert_tokenizer(const fs::path& folder, const JsonView& config, const JsonView& generation,
                       std::size_t token_count, Metadata& metadata) {
  const TokenizerFiles files(folder);
  TokenList tokens(token_count);
  const bool byte_level = is_byte_level(files.tokenizer);
  const bool word_piece = is_word_piece(files.tokenizer);
  const bool sentence_piece = !byte_level && !word_piece;
  if (word_piece) {
    read_word_piece_json(files.tokenizer, tokens, metadata);
  } else if (byte_level) {
    read_byte_level_json(files.tokenizer, tokens, metadata);
  } else if (!is_absent(folder / "tokenizer.model")) {
    read_sentence_piece_model(folder / "tokenizer.model", tokens, metadata);
  } else if (files.tokenizer) {
    read_sentence_piece_json(files.tokenizer, tokens, metadata);
  } else {
    throw FileError("{} has neither tokenizer.json nor tokenizer.model; download one into it",
                    folder.string());
  }
  if (const JsonView prefix = files.settings["add_prefix_space"]; prefix && sentence_piece) {
    metadata.set("tokenizer.ggml.add_space_prefix", prefix.flag());
  }
  read_added_tokens(files, tokens);
  convert_special_tokens(files, config, generation, tokens, metadata);
  set_token_arrays(tokens, sentence_piece, metadata);
  convert_chat_templates(folder, files.settings, metadata);
  // A vocabulary that will not load should fail now, not after the weights are written.
  const Tokenizer check(metadata);
}

}  // namespace kamerton::hub
