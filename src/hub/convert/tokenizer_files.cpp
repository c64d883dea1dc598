#include "hub/convert/tokenizer_files.h"

#include <algorithm>
#include <charconv>
#include <iterator>
#include <optional>
#include <set>
#include <utility>

#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/text_encoding.h"
#include "hub/convert/model_config.h"
#include "hub/convert/token_list.h"
#include "hub/names.h"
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

/// Returns how many lie past the table's last row, as Gemma 3's token for images does in its text
/// models. The model can neither read nor write those.
std::size_t read_added_tokens(const TokenizerFiles& files, TokenList& tokens) {
  std::set<std::size_t> left_out;
  const auto add = [&](std::size_t id, std::string_view spelling, bool special) {
    if (id < tokens.size()) {
      mark_added(tokens[id], spelling, special);
    } else {
      left_out.insert(id);
    }
  };
  for (const auto& [spelling, id] : files.added_tokens.members()) {
    add(id.integer(), spelling, false);
  }
  for (const JsonView& added : files.tokenizer["added_tokens"].items()) {
    add(added["id"].integer(), added["content"].text(), added["special"].flag_or(false));
  }
  for (const auto& [key, added] : files.settings["added_tokens_decoder"].members()) {
    std::size_t id = 0;
    if (std::from_chars(key.data(), key.data() + key.size(), id).ec != std::errc()) {
      added.reject("a token under its id");
    }
    add(id, added["content"].text(), added["special"].flag_or(false));
  }
  return left_out.size();
}

/// Lists the added tokens that take the white space on one side of them.
void convert_stripping(const TokenizerFiles& files, std::string_view side, std::string_view key,
                       std::size_t token_count, Metadata& metadata) {
  std::vector<std::uint32_t> ids;
  for (const JsonView& added : files.tokenizer["added_tokens"].items()) {
    if (added[side].flag_or(false) && std::cmp_less(added["id"].integer(), token_count)) {
      ids.push_back(static_cast<std::uint32_t>(added["id"].integer()));
    }
  }
  if (!ids.empty()) {
    metadata.set_array(key, ids);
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
  if (const JsonView named = files.settings[key]
                                 .or_else(files.special_tokens[key])
                                 .or_else(files.tokenizer["model"][key])) {
    const std::string_view spelling = named.is_text() ? named.text() : named["content"].text();
    const auto found = std::ranges::find(tokens, spelling, &ListedToken::spelling);
    if (found != tokens.end()) {
      return static_cast<std::uint32_t>(found - tokens.begin());
    }
  }
  const std::vector<std::uint32_t> ids = read_ids(config[key + "_id"], tokens);
  return ids.empty() ? std::nullopt : std::optional(ids.front());
}

/// The tokens that the post-processor puts before and after a text.
struct TextEnds {
  std::vector<std::uint32_t> before;
  std::vector<std::uint32_t> after;
};

std::vector<JsonView> processors_of(const JsonView& stage) {
  return stage["processors"] ? stage["processors"].items() : std::vector{stage};
}

TextEnds read_text_ends(const JsonView& stage, const TokenList& tokens) {
  TextEnds frame;
  const auto append = [&](std::vector<std::uint32_t>& side, const JsonView& ids) {
    std::ranges::copy(read_ids(ids, tokens), std::back_inserter(side));
  };
  for (const JsonView& step : processors_of(stage)) {
    // BERT's and RoBERTa's own processors give each as a spelling and an id.
    if (const auto first = step["cls"].items(), last = step["sep"].items();
        first.size() == 2 && last.size() == 2) {
      append(frame.before, first[1]);
      append(frame.after, last[1]);
    }
    bool after_text = false;
    for (const JsonView& part : step["single"].items()) {
      if (const JsonView special = part["SpecialToken"]) {
        append(after_text ? frame.after : frame.before,
               step["special_tokens"][special["id"].text()]["ids"]);
      } else {
        after_text = true;
      }
    }
  }
  return frame;
}

void convert_special_tokens(const TokenizerFiles& files, const JsonView& config,
                            const JsonView& generation, TokenList& tokens, Metadata& metadata) {
  const auto find = [&](std::string_view role) {
    return find_special(role, files, config, tokens);
  };
  const auto set = [&](std::string_view gguf_role, std::optional<std::uint32_t> id) {
    if (id) {
      metadata.set(fmt::format("tokenizer.ggml.{}_token_id", gguf_role), *id);
      if (tokens[*id].kind == TokenKind::user_defined) {
        tokens[*id].kind = TokenKind::control;
      }
    }
  };
  const JsonView stage = files.tokenizer["post_processor"];
  const TextEnds frame = read_text_ends(stage, tokens);
  // GGUF frames a text with its BOS and EOS, so those must be the post-processor's tokens.
  const auto convert_end = [&](std::string_view role, std::optional<std::uint32_t> id,
                               std::span<const std::uint32_t> added, bool usually) {
    const std::string key = fmt::format("add_{}_token", role);
    const bool adds = files.settings[key].flag_or(usually || !added.empty());
    // Whisper's search writes its own opening tokens.
    if (adds && !added.empty() && metadata.get<std::string>("general.architecture") != "whisper") {
      require_supported(added.size() == 1, stage);
      id = added.front();
    }
    set(role, id);
    metadata.set("tokenizer.ggml." + key, id && adds);
    return id;
  };
  const bool word_piece = is_word_piece(files.tokenizer);
  // Without tokenizer.json the tokenizer is Llama's, which starts every text with BOS.
  convert_end("bos", find(word_piece ? "cls" : "bos"), frame.before, !files.tokenizer);
  const std::optional<std::uint32_t> named_eos = find(word_piece ? "sep" : "eos");
  const std::optional<std::uint32_t> eos = convert_end("eos", named_eos, frame.after, false);
  if (eos != named_eos) {
    set("eot", named_eos);
  }
  if (word_piece) {
    set("seperator", eos);
    set("mask", find("mask"));
  }
  set("unknown", find("unk"));
  set("padding", find("pad"));
  const auto ends = read_ids(generation["eos_token_id"].or_else(config["eos_token_id"]), tokens);
  if (!ends.empty()) {
    metadata.set_array("tokenizer.ggml.eos_token_ids", ends);
  }
  // Whisper's search has rules of its own.
  if (const JsonView list = generation["suppress_tokens"];
      metadata.get<std::string>("general.architecture") != "whisper" && !list.items().empty()) {
    const std::vector<std::uint32_t> banned = read_ids(list, tokens);
    metadata.set_array(Tokenizer::suppressed_key,
                       std::vector<std::int32_t>(banned.begin(), banned.end()));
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

void convert_space_prefix(const TokenizerFiles& files, Metadata& metadata) {
  read_metaspace(files.tokenizer, metadata);
  // Without tokenizer.json, `transformers` makes that Metaspace step itself.
  if (!files.tokenizer && !files.settings["legacy"].flag_or(true)) {
    metadata.set("tokenizer.metaspace.prepend_scheme", "first");
  }
  if (const JsonView prefix = files.settings["add_prefix_space"]) {
    metadata.set("tokenizer.ggml.add_space_prefix", prefix.flag());
  }
}

void set_token_arrays(const TokenList& tokens, bool is_sentence_piece, Metadata& metadata) {
  std::vector<std::string> spellings;
  std::vector<std::int32_t> kinds;
  std::vector<float> scores;
  for (const ListedToken& token : tokens) {
    if (token.spelling.empty()) {
      spellings.push_back(fmt::format("[PAD{}]", spellings.size()));
    } else if (is_sentence_piece && token.kind == TokenKind::user_defined) {
      // SentencePiece marks a space, but GGUF's added tokens are plain text.
      spellings.push_back(replace_all(token.spelling, "▁", " "));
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
                       std::size_t token_count, SourceModel& model) {
  Metadata& metadata = model.metadata;
  const TokenizerFiles files(folder);
  TokenList tokens(token_count);
  const bool byte_level = is_byte_level(files.tokenizer);
  const bool word_piece = is_word_piece(files.tokenizer);
  const bool unigram = is_unigram(files.tokenizer);
  const bool sentence_piece = !byte_level && !word_piece;
  if (unigram) {
    read_unigram_json(files.tokenizer, tokens, metadata);
  } else if (word_piece) {
    read_word_piece_json(files.tokenizer, tokens, metadata);
  } else if (byte_level) {
    read_byte_level_json(files.tokenizer, tokens, metadata);
  } else if (files.tokenizer && metadata.get<std::string>("general.architecture") == "gemma4") {
    read_merged_pieces_json(files.tokenizer, tokens, metadata);
  } else if (!is_absent(folder / "tokenizer.model")) {
    read_sentence_piece_model(folder / "tokenizer.model", tokens, metadata);
  } else if (files.tokenizer) {
    read_sentence_piece_json(files.tokenizer, tokens, metadata);
  } else {
    throw FileError("{} has neither tokenizer.json nor tokenizer.model; download one into it",
                    folder.string());
  }
  if (sentence_piece && !unigram) {
    convert_space_prefix(files, metadata);
  }
  if (const std::size_t count = read_added_tokens(files, tokens); count > 0) {
    model.notes.push_back(
        fmt::format("{} added token(s) have no row in the model, and are left out", count));
  }
  convert_stripping(files, "lstrip", SpaceStripper::left_key, token_count, metadata);
  convert_stripping(files, "rstrip", SpaceStripper::right_key, token_count, metadata);
  convert_special_tokens(files, config, generation, tokens, metadata);
  set_token_arrays(tokens, sentence_piece, metadata);
  convert_chat_templates(folder, files.settings, metadata);
  // A vocabulary that will not load should fail now, not after the weights are written.
  const Tokenizer check(metadata);
}

void convert_pair_template(const fs::path& folder, Metadata& metadata) {
  const JsonView stage = JsonView::read(folder / "tokenizer.json")["post_processor"];
  std::size_t parts = 0;
  for (const JsonView& step : processors_of(stage)) {
    const std::string_view type = step["type"].text_or("");
    parts += type == "RobertaProcessing" ? 6
             : type == "BertProcessing"  ? 5
                                         : step["pair"].items().size();
  }
  // The two texts, with a token at either end and one or two between them.
  metadata.set("tokenizer.ggml.add_sep_token", parts == 6);
  const Tokenizer tokenizer(metadata);
  require_supported(tokenizer.eos() && parts == (tokenizer.doubles_separator() ? 6U : 5U), stage);
  // llama.cpp takes the second of two separators from this key.
  metadata.set("tokenizer.ggml.seperator_token_id",
               static_cast<std::uint32_t>(tokenizer.eos().value()));
}

}  // namespace kamerton::hub
