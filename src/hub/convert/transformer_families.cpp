// The decoders with attention in every layer.

#include "base/error.h"
#include "hub/convert/decoder_mapper.h"
#include "hub/convert/families.h"
#include "hub/convert/towers.h"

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

void convert_mistral_window(ModelConfig& config) {
  if (const JsonView window = config["sliding_window"]) {
    config.set("attention.sliding_window", size_of(window, longest_context));
  }
}

void convert_qwen3_vl_keys(ModelConfig& config) {
  convert_rope_sections(config, {24, 20, 20});
  config.set("n_deepstack_layers",
             static_cast<std::uint32_t>(deepstack_layers(config.whole["vision_config"]).size()));
}

}  // namespace

void convert_llama(ModelConfig& config, TensorMapper& tensors) {
  convert_plain(config, tensors, {.adjacent_rope_pairs = true});
}

void convert_mistral(ModelConfig& config, TensorMapper& tensors) {
  convert_mistral_window(config);
  convert_llama(config, tensors);
}

void convert_mixtral(ModelConfig& config, TensorMapper& tensors) {
  convert_mistral_window(config);
  convert_plain(config, tensors,
                {.adjacent_rope_pairs = true,
                 .feed_forward = "block_sparse_moe.",
                 .gate_up_down = {"w1", "w3", "w2"}},
                true);
}

void convert_qwen2(ModelConfig& config, TensorMapper& tensors) {
  convert_plain(config, tensors, {.always_qkv_bias = true});
}

void convert_qwen3(ModelConfig& config, TensorMapper& tensors) {
  convert_plain(config, tensors, {.head_norms = true});
}

void convert_qwen3_moe(ModelConfig& config, TensorMapper& tensors) {
  require_experts_throughout(config);
  convert_plain(config, tensors, {.head_norms = true}, true);
}

void convert_qwen3_vl(ModelConfig& config, TensorMapper& tensors) {
  convert_qwen3_vl_keys(config);
  convert_qwen3(config, tensors);
}

void convert_qwen3_vl_moe(ModelConfig& config, TensorMapper& tensors) {
  convert_qwen3_vl_keys(config);
  convert_qwen3_moe(config, tensors);
}

void convert_ministral3(ModelConfig& config, TensorMapper& tensors) {
  convert_mistral(config, tensors);
  const JsonView rope = config["rope_parameters"];
  if (const JsonView rate = rope["llama_4_scaling_beta"]; rate.number_or(0) != 0) {
    config.set("attention.temperature_scale", static_cast<float>(positive(rate)));
    config.set("rope.scaling.original_context_length",
               size_of(rope["original_max_position_embeddings"], longest_context));
  }
}

void convert_phi3(ModelConfig& config, TensorMapper& tensors) {
  convert_mistral_window(config);
  const std::int64_t width = config.width;
  const std::int64_t hidden = config.set_size("feed_forward_length", config["intermediate_size"]);
  const std::int64_t queries = std::int64_t{config.heads} * config.head_width;
  const std::int64_t keys = std::int64_t{config.kv_heads} * config.head_width;
  DecoderMapper mapper(config, tensors, {.rope = {.may_be_partial = true, .may_be_long = true}});
  const auto add = [&](std::string_view from, std::string_view to, const Shape& shape) {
    tensors.add_linear(mapper.from(from), mapper.to(to), shape);
  };
  mapper.run([&](std::uint32_t /*layer*/) {
    mapper.add_norm("input_layernorm", "attn_norm");
    add("self_attn.qkv_proj", "attn_qkv", {width, queries + 2 * keys});
    add("self_attn.o_proj", "attn_output", {queries, width});
    mapper.add_norm("post_attention_layernorm", "ffn_norm");
    add("mlp.gate_up_proj", "ffn_up", {width, 2 * hidden});
    add("mlp.down_proj", "ffn_down", {hidden, width});
  });
}

void convert_gpt_oss(ModelConfig& config, TensorMapper& tensors) {
  // GGUF has no keys for these.
  require_supported(config["swiglu_limit"].number() == 7, config["swiglu_limit"]);
  require_supported(config["swiglu_alpha"].number() == 1.702, config["swiglu_alpha"]);
  config.set("attention.sliding_window", size_of(config["sliding_window"], longest_context));
  config.set_pattern("attention.sliding_window_pattern", "attention.sliding_window_pattern",
                     config.layers_of_type("sliding_attention", config["sliding_window_pattern"]));
  config.set_size("feed_forward_length", config["intermediate_size"]);
  DecoderMapper mapper(config, tensors, {});
  const Shape experts = mapper.set_expert_keys();
  mapper.run([&](std::uint32_t /*layer*/) {
    mapper.add_norm("input_layernorm", "attn_norm");
    mapper.add_attention();
    tensors.add(mapper.from("self_attn.sinks"), mapper.to("attn_sinks.weight"), {config.heads});
    mapper.add_norm("post_attention_layernorm", "post_attention_norm");
    tensors.add_linear(mapper.from("mlp.router"), mapper.to("ffn_gate_inp"),
                       {config.width, experts[2]}, true);
    tensors.add_interleaved_experts(mapper.from("mlp.experts."), mapper.to(""), experts);
  });
}

}  // namespace kamerton::hub
