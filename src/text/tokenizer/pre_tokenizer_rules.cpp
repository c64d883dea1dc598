#include "text/tokenizer/pre_tokenizer_rules.h"

#include <algorithm>

namespace kamerton {
namespace {

// No pattern may match nothing or repeat a group: PCRE2 then needs no stack that grows with the
// text. One that can scan a long run and fail must not be tried again from within that run.

constexpr std::string_view gpt2_words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

constexpr std::string_view llama3_words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view qwen2_words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view qwen35_words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
    R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view minicpm5_words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+)"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view seed_coder_words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
    R"(| ?[^\s\p{L}\p{N}\r\n]+|\s*[\r\n]+|\s+(?!\S)|\s+)";

// Qwen's, less the English contractions.
constexpr std::string_view ufakzeka_words = qwen2_words.substr(qwen2_words.find("[^"));

constexpr std::string_view bloom_words = R"( ?[^(\s|.,!?…。，、।۔،)]+)";

constexpr std::string_view tekken_words =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view gpt4o_words =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view deepseek3_words =
    R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+)"
    R"(| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view deepseek_ideographs = R"([\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+)";

constexpr std::string_view deepseek_punctuation =
    R"(\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+)";

// DeepSeek LLM lists most cased letters by range. The class is written by what it leaves out.
constexpr std::string_view deepseek_letters =
    R"(\s?[^\P{L&}\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D})"
    R"(\x{A790}-\x{AB68}\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{1DF2A}]+)";

constexpr auto all_rules = std::to_array<PreTokenizerRules>({
    {.names =
         "gpt-2 phi-2 jais exaone4 granite-docling gigachat a.x-4.0 mellum trillion roberta-bpe "
         "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
     .patterns = {gpt2_words}},
    {.names = "olmo mpt modern-bert", .patterns = {gpt2_words}, .nfc = true},
    {.names = "smollm starcoder refact codeshell exaone minerva-7b mellum2",
     .patterns = {R"(\p{N})", gpt2_words}},
    {.names = "command-r", .patterns = {R"(\p{N})", gpt2_words}, .nfc = true},
    {.names = "glm4", .patterns = {llama3_words}, .ignore_merges = true},
    {.names = "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral lfm2 midm-2.0 jina-v5-nano",
     .patterns = {llama3_words},
     .ignore_merges = true,
     .adds_bos = true},
    {.names = "dbrx smaug-bpe chatglm-bpe", .patterns = {llama3_words}},
    {.names = "qwen2 deepseek-r1-qwen f2llmv2", .patterns = {qwen2_words}, .nfc = true},
    {.names = "stablelm2 hunyuan megrez kormo solar-open grok-2 bailingmoe bailingmoe2 llada-moe",
     .patterns = {qwen2_words}},
    {.names = "minicpm5", .patterns = {R"(\p{N}{1,3})", minicpm5_words}, .ignore_merges = true},
    {.names = "seed-coder", .patterns = {seed_coder_words}},
    {.names = "ufakzeka", .patterns = {ufakzeka_words}},
    {.names = "poro-chat bloom gpt3-finnish", .patterns = {bloom_words}},
    {.names = "viking", .patterns = {bloom_words, R"(\p{N})"}},
    {.names = "qwen35", .patterns = {qwen35_words}, .nfc = true},
    {.names = "tekken", .patterns = {tekken_words}, .ignore_merges = true, .adds_bos = true},
    {.names = "gpt-4o llama4 granite-embed-multi-97m",
     .patterns = {gpt4o_words},
     .ignore_merges = true},
    {.names = "kanana2 talkie minimax-m2", .patterns = {gpt4o_words}},
    {.names = "deepseek-llm",
     .patterns = {R"([\r\n])", deepseek_letters, deepseek_punctuation, R"(\s++(*SKIP)\z)",
                  deepseek_ideographs, R"(\p{N})"}},
    {.names = "deepseek-coder",
     .patterns = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", deepseek_ideographs, R"(\p{N})"}},
    {.names = "deepseek-v3 hunyuan-dense joyai-llm",
     .patterns = {R"(\p{N}{1,3})", R"([\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+)", deepseek3_words}},
    {.names = "falcon", .patterns = {R"([\p{P}$+<=>^~|`]+)", gpt2_words, "[0-9]{3}"}},
    // What GGUF readers assume for a file older than `tokenizer.ggml.pre`.
    {.names = "default", .patterns = {R"([\p{P}$+<=>^~|]+)", gpt2_words, R"(\p{N}+)", "[0-9]{3}"}},
});

bool lists(std::string_view names, std::string_view name) {
  while (!names.empty()) {
    const std::string_view first = names.substr(0, names.find(' '));
    if (first == name) {
      return true;
    }
    names.remove_prefix(std::min(first.size() + 1, names.size()));
  }
  return false;
}

}  // namespace

std::span<const PreTokenizerRules> all_pre_tokenizer_rules() {
  return all_rules;
}

const PreTokenizerRules* find_pre_tokenizer_rules(std::string_view name) {
  for (const PreTokenizerRules& rules : all_rules) {
    if (lists(rules.names, name)) {
      return &rules;
    }
  }
  return nullptr;
}

}  // namespace kamerton
