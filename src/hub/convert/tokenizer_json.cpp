// Reads the tokenizers that a tokenizer.json can describe and a GGUF file can hold.

#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <unordered_map>

#include "base/error.h"
#include "hub/convert/token_list.h"
#include "hub/names.h"
#include "text/tokenizer/pre_tokenizer_rules.h"

namespace kamerton::hub {
namespace {

[[noreturn]] void throw_unsupported(const JsonView& value) {
  throw UnsupportedError("{}, a tokenizer that Kamerton cannot convert; choose another model",
                         value.describe());
}

/// The steps of a stage, which is null, one step, or a Sequence that lists them under `key`.
std::vector<JsonView> steps_of(const JsonView& stage, std::string_view key) {
  if (stage["type"].text_or("") == "Sequence") {
    return stage[key].items();
  }
  return stage ? std::vector{stage} : std::vector<JsonView>{};
}

void read_vocabulary(const JsonView& model, TokenList& tokens, std::string_view type = "BPE") {
  if (model["type"].text_or(type) != type) {
    throw_unsupported(model["type"]);
  }
  const auto members = model["vocab"].members();
  if (members.empty()) {
    model["vocab"].reject("the tokens");
  }
  for (const auto& [spelling, id] : members) {
    token_at(tokens, id) = {std::string(spelling), TokenKind::normal};
  }
}

/// A merge is "left right", or in newer files a list of the two.
std::pair<std::string_view, std::string_view> read_merge(const JsonView& merge) {
  if (merge.is_text()) {
    const std::string_view text = merge.text();
    if (const std::size_t space = text.find(' '); space != std::string_view::npos) {
      return {text.substr(0, space), text.substr(space + 1)};
    }
  } else if (const std::vector<JsonView> parts = merge.items(); parts.size() == 2) {
    return {parts[0].text(), parts[1].text()};
  }
  merge.reject("a pair of tokens");
}

std::vector<std::string> list_merges(const JsonView& tokenizer) {
  std::vector<std::string> merges;
  for (const JsonView& merge : tokenizer["model"]["merges"].items()) {
    const auto [left, right] = read_merge(merge);
    merges.push_back(fmt::format("{} {}", left, right));
  }
  return merges;
}

/// The pattern that a pre-tokenizer step cuts the text with. Empty if it does not cut.
std::string_view pattern_of(const JsonView& step) {
  const std::string_view type = step["type"].text();
  if (type == "ByteLevel" && !step["add_prefix_space"].flag_or(false)) {
    return step["use_regex"].flag_or(true) ? find_pre_tokenizer_rules("gpt-2")->patterns[0] : "";
  }
  if (type == "Digits") {
    return step["individual_digits"].flag_or(false) ? R"(\p{N})" : R"(\p{N}+)";
  }
  // Removing all but the matches is the same as isolating them, as the patterns match everything.
  const std::string_view isolating = step["invert"].flag_or(false) ? "Removed" : "Isolated";
  if (type == "Split" && step["behavior"].text() == isolating && step["pattern"]["Regex"]) {
    return step["pattern"]["Regex"].text();
  }
  throw_unsupported(step["type"]);
}

/// Rewrites the parts that publishers spell in several ways, and that match the same text.
std::string usual_spelling(std::string_view published) {
  constexpr auto synonyms = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"\r", R"(\r)"},
      {"\n", R"(\n)"},
      {"'(?i:[sdmt]|ll|ve|re)", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"},
      {R"([^\r\n\p{L}\p{N}]?+\p{L})", R"([^\r\n\p{L}\p{N}]?\p{L})"},
      {R"(\p{L}++|)", R"(\p{L}+|)"},
      {R"(\p{N}]++[\r\n]*)", R"(\p{N}]+[\r\n]*)"},
      {R"([\r\n]*+|)", R"([\r\n]*|)"},
      {R"(\p{N}{1}|)", R"(\p{N}|)"},
      {R"(|\s*[\r\n]|)", R"(|\s*[\r\n]+|)"},
      // DeepSeek's.
      {R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~])", R"([!-/:-@\[-`{-~])"},
      {"\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF", R"(\x{4E00}-\x{9FA5}\x{3040}-\x{30FF})"},
      {"\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF", R"(\x{800}-\x{9FA5}\x{AC00}-\x{D7FF})"},
      {"\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002",
       R"(\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002})"},
  });
  // DeepSeek V2 lists its letters in nearly a hundred ranges.
  const auto& deepseek = find_pre_tokenizer_rules("deepseek-llm")->patterns;
  if (published.starts_with("\\s?[A-Za-z\u00B5\u00C0-\u00D6") &&
      published.ends_with("\U0001E900-\U0001E943]+")) {
    return std::string(deepseek[1]);
  }
  if (published == R"(\s+$)") {
    return std::string(deepseek[3]);
  }
  std::string pattern(published);
  for (const auto& [other, usual] : synonyms) {
    pattern = replace_all(pattern, other, usual);
  }
  // That last choice is reached only by a space that stands alone.
  return pattern.ends_with(R"(|\s+(?!\S)|\s)") ? pattern + "+" : pattern;
}

/// GGUF holds only a name for the rules, so find the name whose rules are the file's.
void convert_pre_tokenizer(const JsonView& tokenizer, Metadata& metadata) {
  bool nfc = false;
  for (const JsonView& step : steps_of(tokenizer["normalizer"], "normalizers")) {
    if (step["type"].text() != "NFC") {
      throw_unsupported(step["type"]);
    }
    nfc = true;
  }
  std::vector<std::string> patterns;
  for (const JsonView& step : steps_of(tokenizer["pre_tokenizer"], "pretokenizers")) {
    if (const std::string_view pattern = pattern_of(step); !pattern.empty()) {
      patterns.push_back(usual_spelling(pattern));
    }
  }
  patterns.resize(std::max(patterns.size(), PreTokenizerRules{}.patterns.size()));
  const bool ignore_merges = tokenizer["model"]["ignore_merges"].flag_or(false);
  const PreTokenizerRules* found = nullptr;
  for (const PreTokenizerRules& rules : all_pre_tokenizer_rules()) {
    if (std::ranges::equal(rules.patterns, patterns) && rules.ignore_merges == ignore_merges &&
        (found == nullptr || rules.nfc == nfc)) {
      found = &rules;
    }
  }
  if (found == nullptr) {
    throw UnsupportedError(
        "{} splits text by rules that Kamerton does not have; choose another model",
        tokenizer.source());
  }
  metadata.set("tokenizer.ggml.pre", found->names.substr(0, found->names.find(' ')));
  if (found->nfc != nfc) {
    metadata.set("tokenizer.ggml.normalizer.nfc", nfc);
  }
}

/// Whether the normalizer puts a space before the text. Newer files leave that to Metaspace.
bool adds_space_prefix(const JsonView& tokenizer) {
  bool adds = false;
  bool replaces_spaces = false;
  for (const JsonView& step : steps_of(tokenizer["normalizer"], "normalizers")) {
    if (step["type"].text() == "Prepend") {
      adds = true;
    } else if (step["type"].text() != "Replace" || step["pattern"]["String"].text_or("") != " ") {
      throw_unsupported(step["type"]);
    } else {
      replaces_spaces = true;
    }
  }
  for (const JsonView& step : steps_of(tokenizer["pre_tokenizer"], "pretokenizers")) {
    // Gemma splits at spaces when none is left.
    if (replaces_spaces && step["type"].text() == "Split" &&
        step["pattern"]["String"].text_or("") == " ") {
      continue;
    }
    if (step["type"].text() != "Metaspace") {
      throw_unsupported(step["type"]);
    }
  }
  return adds;
}

std::vector<std::uint8_t> from_base64(const JsonView& value) {
  const std::string_view text = value.text();
  std::vector<std::uint8_t> bytes(text.size());
  const int size =
      EVP_DecodeBlock(bytes.data(), reinterpret_cast<const unsigned char*>(text.data()),
                      static_cast<int>(text.size()));
  const int padding = text.ends_with("==") ? 2 : text.ends_with('=') ? 1 : 0;
  if (size < padding) {
    value.reject("base64");
  }
  bytes.resize(size - padding);
  return bytes;
}

/// `transformers` has had several ways to write SentencePiece's treatment of spaces.
void convert_unigram_steps(const JsonView& tokenizer, Metadata& metadata) {
  bool merges = false;
  bool strips_end = false;
  for (const JsonView& step : steps_of(tokenizer["normalizer"], "normalizers")) {
    const std::string_view type = step["type"].text();
    if (type == "Precompiled") {
      metadata.set_array("tokenizer.ggml.precompiled_charsmap",
                         from_base64(step["precompiled_charsmap"]));
    } else if (type == "Replace" && step["pattern"]["Regex"].text_or("") == " {2,}" &&
               (step["content"].text() == " " || step["content"].text() == "▁")) {
      merges = true;
    } else if (type == "Strip") {
      strips_end = step["strip_right"].flag();
    } else {
      throw_unsupported(step["type"]);
    }
  }
  bool adds_space = false;
  for (const JsonView& step : steps_of(tokenizer["pre_tokenizer"], "pretokenizers")) {
    if (step["type"].text() == "WhitespaceSplit") {
      merges = strips_end = true;
    } else if (step["type"].text() == "Metaspace") {
      adds_space = step["prepend_scheme"].text_or("always") == "always" &&
                   step["add_prefix_space"].flag_or(true);
    } else {
      throw_unsupported(step["type"]);
    }
  }
  if (!merges || !adds_space) {
    throw_unsupported(tokenizer["pre_tokenizer"]);
  }
  metadata.set("tokenizer.ggml.add_space_prefix", true);
  metadata.set("tokenizer.ggml.remove_extra_whitespaces", true);
  if (!strips_end) {
    metadata.set("tokenizer.unigram.keep_trailing_space", true);
  }
}

}  // namespace

bool is_byte_level(const JsonView& tokenizer) {
  return std::ranges::any_of(
      steps_of(tokenizer["pre_tokenizer"], "pretokenizers"),
      [](const JsonView& step) { return step["type"].text() == "ByteLevel"; });
}

bool is_word_piece(const JsonView& tokenizer) {
  // The oldest files do not name their model's type.
  return static_cast<bool>(tokenizer["model"]["max_input_chars_per_word"]);
}

bool is_unigram(const JsonView& tokenizer) {
  return tokenizer["model"]["vocab"].is_list();
}

void read_metaspace(const JsonView& tokenizer, Metadata& metadata) {
  for (const JsonView& step : steps_of(tokenizer["pre_tokenizer"], "pretokenizers")) {
    if (step["type"].text() != "Metaspace") {
      continue;
    }
    const std::string_view scheme = step["prepend_scheme"].text_or("always");
    const bool adds = scheme != "never" && step["add_prefix_space"].flag_or(true);
    const bool normalizer_adds = adds_space_prefix(tokenizer);
    metadata.set("tokenizer.ggml.add_space_prefix", adds || normalizer_adds);
    if (adds && !normalizer_adds) {
      metadata.set("tokenizer.metaspace.prepend_scheme", scheme);
    }
    metadata.set("tokenizer.metaspace.split", step["split"].flag_or(true));
  }
}

void read_word_piece_json(const JsonView& tokenizer, TokenList& tokens, Metadata& metadata) {
  const JsonView model = tokenizer["model"];
  const JsonView normalizer = tokenizer["normalizer"];
  const auto require = [](bool supported, const JsonView& value) {
    if (!supported) {
      throw_unsupported(value);
    }
  };
  require(normalizer["type"].text_or("") == "BertNormalizer", normalizer["type"]);
  require(normalizer["clean_text"].flag_or(true), normalizer["clean_text"]);
  require(normalizer["handle_chinese_chars"].flag_or(true), normalizer["handle_chinese_chars"]);
  require(tokenizer["pre_tokenizer"]["type"].text_or("") == "BertPreTokenizer",
          tokenizer["pre_tokenizer"]["type"]);
  require(model["max_input_chars_per_word"].number() == 100, model["max_input_chars_per_word"]);
  read_vocabulary(model, tokens, "WordPiece");
  // The file marks the tokens that continue a word, and GGUF those that start one.
  const std::string_view mark = model["continuing_subword_prefix"].text_or("##");
  for (ListedToken& token : tokens) {
    if (token.spelling.size() > mark.size() && token.spelling.starts_with(mark)) {
      token.spelling.erase(0, mark.size());
    } else if (token.kind == TokenKind::normal) {
      token.spelling.insert(0, "▁");
    }
  }
  const bool lowers_case = normalizer["lowercase"].flag_or(true);
  metadata.set("tokenizer.ggml.model", "bert");
  metadata.set("tokenizer.ggml.normalizer.lowercase", lowers_case);
  metadata.set("tokenizer.ggml.normalizer.strip_accents",
               normalizer["strip_accents"].flag_or(lowers_case));
}

void read_byte_level_json(const JsonView& tokenizer, TokenList& tokens, Metadata& metadata) {
  read_vocabulary(tokenizer["model"], tokens);
  metadata.set("tokenizer.ggml.model", "gpt2");
  convert_pre_tokenizer(tokenizer, metadata);
  metadata.set_array("tokenizer.ggml.merges", list_merges(tokenizer));
}

void read_unigram_json(const JsonView& tokenizer, TokenList& tokens, Metadata& metadata) {
  const JsonView model = tokenizer["model"];
  if (model["byte_fallback"].flag_or(false)) {
    throw_unsupported(model["byte_fallback"]);
  }
  const std::vector<JsonView> entries = model["vocab"].items();
  if (entries.size() > tokens.size()) {
    throw FileError("{} has more tokens than the model's {}; use the model's own tokenizer",
                    tokenizer.source(), tokens.size());
  }
  std::ranges::transform(entries, tokens.begin(), [](const JsonView& entry) {
    const std::vector<JsonView> parts = entry.items();
    if (parts.size() != 2) {
      entry.reject("a token and its score");
    }
    return ListedToken{std::string(parts[0].text()), TokenKind::normal,
                       static_cast<float>(parts[1].number())};
  });
  token_at(tokens, model["unk_id"]).kind = TokenKind::unknown;
  metadata.set("tokenizer.ggml.model", "t5");
  metadata.set("tokenizer.ggml.unknown_token_id",
               static_cast<std::uint32_t>(model["unk_id"].integer()));
  convert_unigram_steps(tokenizer, metadata);
}

void read_sentence_piece_json(const JsonView& tokenizer, TokenList& tokens, Metadata& metadata) {
  const JsonView model = tokenizer["model"];
  read_vocabulary(model, tokens);
  if (!model["byte_fallback"].flag_or(false)) {
    throw_unsupported(model["byte_fallback"]);
  }
  // SentencePiece merges the pair whose result scores highest, so the earliest merge must.
  std::unordered_map<std::string, float> scores;
  for (const JsonView& merge : model["merges"].items()) {
    const auto [left, right] = read_merge(merge);
    scores.emplace(fmt::format("{}{}", left, right), -static_cast<float>(scores.size()));
  }
  const std::string_view unknown = model["unk_token"].text_or("<unk>");
  for (ListedToken& token : tokens) {
    const auto found = scores.find(token.spelling);
    token.score = found == scores.end() ? -static_cast<float>(scores.size()) : found->second;
    if (token.spelling == unknown) {
      token.kind = TokenKind::unknown;
    } else if (token.spelling.size() == 6 && token.spelling.starts_with("<0x") &&
               token.spelling.ends_with('>')) {
      token.kind = TokenKind::byte;
    }
  }
  metadata.set("tokenizer.ggml.model", "llama");
  metadata.set("tokenizer.ggml.add_space_prefix", adds_space_prefix(tokenizer));
}

void read_merged_pieces_json(const JsonView& tokenizer, TokenList& tokens, Metadata& metadata) {
  read_sentence_piece_json(tokenizer, tokens, metadata);
  metadata.set("tokenizer.ggml.model", "gemma4");
  metadata.set_array("tokenizer.ggml.merges", list_merges(tokenizer));
}

}  // namespace kamerton::hub
