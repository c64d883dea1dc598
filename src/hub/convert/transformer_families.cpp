// The families with attention in every layer.

#include <cmath>

#include "base/error.h"
#include "hub/convert/decoder_mapper.h"
#include "hub/convert/families.h"

namespace kamerton::hub {
namespace {

void convert_plain(ModelConfig& config, TensorMapper& tensors, const DecoderLayout& layout,
                   bool experts = false) {
  DecoderMapper mapper(config, tensors, layout);
  // Qwen's window covers only some layers, which GGUF cannot say. It changes nothing until it is
  // full.
  const JsonView window = config["sliding_window"];
  if (config["use_sliding_window"].flag_or(false) && window &&
      size_of(window, longest_context) < config.context) {
    config.note(fmt::format("the context length becomes {}, the model's sliding window",
                            config.set_size("context_length", window)));
  }
  const std::uint32_t hidden = config.set_size("feed_forward_length", config["intermediate_size"]);
  mapper.run([&](std::uint32_t /*layer*/) {
    mapper.add_norm("input_layernorm", "attn_norm");
    mapper.add_attention();
    mapper.add_norm("post_attention_layernorm", "ffn_norm");
    if (experts) {
      mapper.add_experts();
    } else {
      mapper.add_feed_forward(hidden);
    }
  });
}

void convert_gemma_windows(ModelConfig& config) {
  config.set("attention.sliding_window", size_of(config["sliding_window"], longest_context));
  const JsonView local_rope = config["rope_parameters"]["sliding_attention"];
  require_supported(local_rope["rope_type"].text_or("default") == "default",
                    local_rope["rope_type"]);
  config.set("rope.freq_base_swa", static_cast<float>(positive(local_rope["rope_theta"].or_else(
                                       config["rope_local_base_freq"]))));
  config.set_pattern("attention.sliding_window_pattern", "attention.sliding_window_pattern",
                     config.layers_of_type("sliding_attention", config["sliding_window_pattern"]));
}

}  // namespace

void convert_llama(ModelConfig& config, TensorMapper& tensors) {
  convert_plain(config, tensors, {.adjacent_rope_pairs = true});
}

void convert_mistral(ModelConfig& config, TensorMapper& tensors) {
  if (const JsonView window = config["sliding_window"]) {
    config.set("attention.sliding_window", size_of(window, longest_context));
  }
  convert_llama(config, tensors);
}

void convert_qwen2(ModelConfig& config, TensorMapper& tensors) {
  convert_plain(config, tensors, {.always_qkv_bias = true});
}

void convert_qwen3(ModelConfig& config, TensorMapper& tensors) {
  convert_plain(config, tensors, {.head_norms = true});
}

void convert_qwen3_moe(ModelConfig& config, TensorMapper& tensors) {
  require_supported(config["decoder_sparse_step"].number_or(1) == 1, config["decoder_sparse_step"]);
  require_supported(config["mlp_only_layers"].items().empty(), config["mlp_only_layers"]);
  convert_plain(config, tensors, {.head_norms = true}, true);
}

void convert_gemma3(ModelConfig& config, TensorMapper& tensors) {
  require_supported(!config["attn_logit_softcapping"], config["attn_logit_softcapping"]);
  if (const JsonView cap = config["final_logit_softcapping"]) {
    config.set("final_logit_softcapping", static_cast<float>(positive(cap)));
  }
  require_supported(!config["use_bidirectional_attention"].flag_or(false),
                    config["use_bidirectional_attention"]);
  convert_gemma_windows(config);
  config.set("attention.scale",
             static_cast<float>(1 / std::sqrt(positive(config["query_pre_attn_scalar"]))));
  const std::uint32_t hidden = config.set_size("feed_forward_length", config["intermediate_size"]);
  DecoderMapper mapper(
      config, tensors,
      {.head_norms = true, .offset_norms = true, .activation = "gelu_pytorch_tanh"});
  mapper.run([&](std::uint32_t /*layer*/) {
    mapper.add_norm("input_layernorm", "attn_norm");
    mapper.add_attention();
    mapper.add_norm("post_attention_layernorm", "post_attention_norm");
    mapper.add_norm("pre_feedforward_layernorm", "ffn_norm");
    mapper.add_feed_forward(hidden);
    mapper.add_norm("post_feedforward_layernorm", "post_ffw_norm");
  });
}

void convert_bert(ModelConfig& config, TensorMapper& tensors) {
  require_supported(config["hidden_act"].text_or("gelu") == "gelu", config["hidden_act"]);
  require_supported(config["position_embedding_type"].text_or("absolute") == "absolute",
                    config["position_embedding_type"]);
  require_supported(!config["is_decoder"].flag_or(false), config["is_decoder"]);
  config.set("attention.causal", false);
  if (!config.metadata().contains(config.key("pooling_type"))) {
    constexpr std::uint32_t mean_pooling = 1;
    config.set("pooling_type", mean_pooling);
  }
  config.set("attention.layer_norm_epsilon",
             static_cast<float>(config["layer_norm_eps"].number_or(1e-12)));
  const std::int64_t width = config.width;
  const std::uint32_t hidden = config.set_size("feed_forward_length", config["intermediate_size"]);
  const std::uint32_t types = size_of(config["type_vocab_size"]);
  config.metadata().set("tokenizer.ggml.token_type_count", types);

  tensors.add_token_table("embeddings.word_embeddings.weight", {width, config.tokens});
  tensors.add_linear("embeddings.position_embeddings", "position_embd", {width, config.context});
  tensors.add_linear("embeddings.token_type_embeddings", "token_types", {width, types});
  tensors.add_linear("embeddings.LayerNorm", "token_embd_norm", {width}, true);
  for (std::uint32_t layer = 0; layer < config.layers; ++layer) {
    const auto add = [&](std::string_view from, std::string_view to, const Shape& shape) {
      tensors.add_linear(fmt::format("encoder.layer.{}.{}", layer, from),
                         fmt::format("blk.{}.{}", layer, to), shape, true);
    };
    add("attention.self.query", "attn_q", {width, width});
    add("attention.self.key", "attn_k", {width, width});
    add("attention.self.value", "attn_v", {width, width});
    add("attention.output.dense", "attn_output", {width, width});
    add("attention.output.LayerNorm", "attn_output_norm", {width});
    add("intermediate.dense", "ffn_up", {width, hidden});
    add("output.dense", "ffn_down", {hidden, width});
    add("output.LayerNorm", "layer_output_norm", {width});
  }
  // The heads that pre-training used.
  for (const std::string_view prefix : {"pooler.", "bert.pooler.", "cls."}) {
    tensors.leave_out(prefix);
  }
}

}  // namespace kamerton::hub
