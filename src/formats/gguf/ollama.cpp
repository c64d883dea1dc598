#include "formats/gguf/ollama.h"

#include <algorithm>
#include <array>
#include <utility>

namespace kamerton::gguf {
namespace {

/// Ollama keeps a model's template outside its file. Gemma has no system turn: that text opens the
/// first one.
constexpr std::string_view gemma3_template =
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{% if loop.first or loop.previtem.role != 'system' %}"
    "{{ '<start_of_turn>' + ('model' if message.role == 'assistant' else 'user') + '\n' }}"
    "{% endif %}"
    "{{ message.content | trim }}"
    "{{ '\n\n' if message.role == 'system' else '<end_of_turn>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}";

template <MetadataValue T>
void set_default(Metadata& metadata, std::string_view key, const T& value) {
  if (!metadata.contains(key)) {
    metadata.set(key, value);
  }
}

Tensor* find(std::vector<Tensor>& tensors, std::string_view name) {
  const auto found = std::ranges::find(tensors, name, &Tensor::name);
  return found == tensors.end() ? nullptr : &*found;
}

template <MetadataValue T>
void shorten(Metadata& metadata, std::string_view key, std::size_t count) {
  if (metadata.contains(key)) {
    std::vector<T> values = metadata.get_array<T>(key);
    values.resize(std::min(values.size(), count));
    metadata.set_array(key, values);
  }
}

/// Gemma 3 has an image's placeholder as a token past the last row of its table, or spare rows
/// past its last token. No text needs either.
void match_tokens_and_rows(Metadata& metadata, std::vector<Tensor>& tensors) {
  constexpr std::string_view tokens_key = "tokenizer.ggml.tokens";
  const Tensor* table = find(tensors, "token_embd.weight");
  if (table == nullptr || !metadata.contains(tokens_key)) {
    return;
  }
  const auto rows = static_cast<std::size_t>(table->rows());
  const std::size_t tokens = metadata.entry(tokens_key)->count;
  constexpr std::size_t most_spare = 64;
  if (tokens > rows + most_spare || rows > tokens + most_spare) {
    return;
  }
  if (tokens > rows) {
    shorten<std::string_view>(metadata, tokens_key, rows);
    shorten<float>(metadata, "tokenizer.ggml.scores", rows);
    shorten<std::int32_t>(metadata, "tokenizer.ggml.token_type", rows);
  }
  for (const std::string_view name : {"token_embd.weight", "output.weight"}) {
    if (Tensor* matrix = find(tensors, name);
        matrix != nullptr && tokens > 0 && std::cmp_greater(matrix->rows(), tokens)) {
      *matrix = matrix->slice(0, static_cast<std::int64_t>(tokens));
    }
  }
}

bool is_ollamas_gemma3(const Metadata& metadata, const std::vector<Tensor>& tensors) {
  constexpr auto marks = std::to_array<std::string_view>(
      {"gemma3.mm.tokens_per_image", "gemma3.rope.global.freq_base", "gemma3.rope.local.freq_base",
       "tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"});
  return std::ranges::any_of(marks, [&](std::string_view key) { return metadata.contains(key); }) ||
         std::ranges::any_of(tensors,
                             [](const Tensor& tensor) { return tensor.name.starts_with("v."); });
}

void adapt_gemma3(Metadata& metadata) {
  constexpr auto renamed = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"gemma3.rope.global.freq_base", "gemma3.rope.freq_base"},
      {"gemma3.rope.local.freq_base", "gemma3.rope.freq_base_swa"},
      {"gemma3.rope.scaling.beta_fast", "gemma3.rope.scaling.yarn_beta_fast"},
      {"gemma3.rope.scaling.beta_slow", "gemma3.rope.scaling.yarn_beta_slow"},
  });
  for (const auto& [theirs, usual] : renamed) {
    if (const auto value = metadata.find<float>(theirs)) {
      set_default(metadata, usual, *value);
      metadata.erase(theirs);
    }
  }
  set_default(metadata, "gemma3.attention.layer_norm_rms_epsilon", 1e-6F);
  // The files of 4B and up leave out the scaling that their long context rests on.
  if (metadata.get<std::int64_t>("gemma3.context_length", 0) >= 131072) {
    set_default(metadata, "gemma3.rope.scaling.type", std::string_view("linear"));
    set_default(metadata, "gemma3.rope.scaling.factor", 8.0F);
  }
  // The file of 1B, which has 26 layers, states Gemma 2's soft cap. That model has none.
  if (metadata.get<std::int64_t>("gemma3.block_count", 0) == 26) {
    metadata.erase("gemma3.final_logit_softcapping");
  }
  set_default(metadata, "tokenizer.chat_template", gemma3_template);
}

void adapt_lfm2(const std::string& family, Metadata& metadata, std::vector<Tensor>& tensors) {
  if (constexpr std::string_view key = "tokenizer.ggml.pre";
      metadata.get<std::string_view>(key, "default") == "default") {
    metadata.set(key, "lfm2");
  }
  Tensor* norm = find(tensors, "output_norm.weight");
  if (norm == nullptr || find(tensors, "token_embd_norm.weight") != nullptr) {
    return;
  }
  norm->name = "token_embd_norm.weight";
  // The key may hold config.json's width, of which the model takes two thirds.
  if (const Tensor* gate = find(tensors, "blk.0.ffn_gate.weight")) {
    metadata.set(family + ".feed_forward_length", static_cast<std::uint32_t>(gate->rows()));
  }
}

/// Its files leave out how the model takes images. The sections are those of every published size.
void adapt_qwen3_vl(const std::string& family, Metadata& metadata) {
  const MetadataEntry* layers = metadata.entry(family + ".vision.deepstack_visual_indexes");
  if (layers == nullptr) {
    return;
  }
  set_default(metadata, family + ".n_deepstack_layers", static_cast<std::uint32_t>(layers->count));
  if (const std::string key = family + ".rope.dimension_sections"; !metadata.contains(key)) {
    const std::string own = family + ".mrope_sections";
    metadata.set_array(key, metadata.contains(own) ? metadata.get_array<std::int32_t>(own)
                                                   : std::vector{24, 20, 20});
  }
}

}  // namespace

void adapt_ollama_file(Metadata& metadata, std::vector<Tensor>& tensors) {
  const auto family = metadata.get<std::string>("general.architecture", "");
  if (family == "gemma3") {
    if (is_ollamas_gemma3(metadata, tensors)) {
      adapt_gemma3(metadata);
    }
    match_tokens_and_rows(metadata, tensors);
  } else if (family == "lfm2" || family == "lfm2moe") {
    adapt_lfm2(family, metadata, tensors);
  } else if (family == "qwen3vl" || family == "qwen3vlmoe") {
    adapt_qwen3_vl(family, metadata);
  }
}

}  // namespace kamerton::gguf
