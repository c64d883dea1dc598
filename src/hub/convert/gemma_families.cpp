#include <charconv>
#include <cmath>

#include "base/error.h"
#include "hub/convert/decoder_mapper.h"
#include "hub/convert/families.h"

namespace kamerton::hub {
namespace {

void convert_caps(ModelConfig& config) {
  require_supported(!config["attn_logit_softcapping"], config["attn_logit_softcapping"]);
  if (const JsonView cap = config["final_logit_softcapping"]) {
    config.set("final_logit_softcapping", static_cast<float>(positive(cap)));
  }
}

/// `matrices` is as for DecoderMapper::add_attention.
void add_gemma_layer(DecoderMapper& mapper, std::int64_t hidden, int matrices = 3) {
  mapper.add_norm("input_layernorm", "attn_norm");
  mapper.add_attention(matrices);
  mapper.add_norm("post_attention_layernorm", "post_attention_norm");
  mapper.add_norm("pre_feedforward_layernorm", "ffn_norm");
  mapper.add_feed_forward(hidden);
  mapper.add_norm("post_feedforward_layernorm", "post_ffw_norm");
}

struct GemmaHeads {
  std::uint32_t kv = 0;
  std::uint32_t width = 0;

  bool operator==(const GemmaHeads&) const = default;
};

/// Those of the layers with no window. Newer files repeat them for each such layer.
GemmaHeads read_global_heads(const ModelConfig& config, const std::vector<bool>& windowed) {
  const auto read = [&](const JsonView& kv, const JsonView& width) {
    return GemmaHeads{kv ? size_of(kv, config.heads) : config.kv_heads,
                      width ? size_of(width, widest_head) : config.head_width};
  };
  const JsonView by_layer = config["per_layer_config"];
  if (!by_layer) {
    const bool own_count = config["attention_k_eq_v"].flag_or(false);
    return read(config[own_count ? "num_global_key_value_heads" : "num_key_value_heads"],
                config["global_head_dim"]);
  }
  std::vector<GemmaHeads> all;
  for (const auto& [name, own] : by_layer.members()) {
    std::size_t layer = windowed.size();
    std::from_chars(name.data(), name.data() + name.size(), layer);
    const std::size_t known = (own["num_key_value_heads"] ? 1 : 0) + (own["head_dim"] ? 1 : 0);
    all.push_back(read(own["num_key_value_heads"], own["head_dim"]));
    require_supported(layer < windowed.size() && !windowed[layer] &&
                          own.members().size() == known && all.back() == all.front(),
                      own);
  }
  return all.empty() ? GemmaHeads{config.kv_heads, config.head_width} : all.front();
}

void add_gemma_experts(DecoderMapper& mapper, TensorMapper& tensors) {
  const Shape shape = mapper.set_expert_keys();
  tensors.add_linear(mapper.from("router.proj"), mapper.to("ffn_gate_inp"), {shape[0], shape[2]});
  tensors.add(mapper.from("router.scale"), mapper.to("ffn_gate_inp.scale"), {shape[0]});
  tensors.add(mapper.from("router.per_expert_scale"), mapper.to("ffn_down_exps.scale"), {shape[2]});
  tensors.add_experts(mapper.from("experts."), mapper.to(""), shape, DecoderLayout().gate_up_down);
  mapper.add_norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2");
  mapper.add_norm("post_feedforward_layernorm_1", "post_ffw_norm_1");
  mapper.add_norm("post_feedforward_layernorm_2", "post_ffw_norm_2");
}

void add_layer_inputs(const ModelConfig& config, DecoderMapper& mapper, TensorMapper& tensors,
                      std::int64_t length) {
  const JsonView tokens = config["vocab_size_per_layer_input"];
  require_supported(!tokens || size_of(tokens) == config.tokens, tokens);
  const std::int64_t all = length * config.layers;
  tensors.add_linear("embed_tokens_per_layer", "per_layer_token_embd", {all, config.tokens});
  tensors.add_linear("per_layer_model_projection", "per_layer_model_proj", {config.width, all});
  mapper.add_norm("per_layer_projection_norm", "per_layer_proj_norm", length);
}

}  // namespace

void convert_gemma3(ModelConfig& config, TensorMapper& tensors) {
  convert_caps(config);
  convert_window(config);
  config.set_pattern("attention.sliding_window_pattern", "attention.sliding_window_pattern",
                     config.layers_of_type("sliding_attention", config["sliding_window_pattern"]));
  config.set("attention.scale",
             static_cast<float>(1 / std::sqrt(positive(config["query_pre_attn_scalar"]))));
  const std::uint32_t hidden = config.set_size("feed_forward_length", config["intermediate_size"]);
  DecoderMapper mapper(
      config, tensors,
      {.head_norms = true, .offset_norms = true, .activation = "gelu_pytorch_tanh"});
  mapper.run([&](std::uint32_t /*layer*/) { add_gemma_layer(mapper, hidden); });
}

void convert_gemma_embedding(ModelConfig& config, TensorMapper& tensors) {
  config.make_encoder();
  convert_gemma3(config, tensors);
}

void convert_gemma4(ModelConfig& config, TensorMapper& tensors) {
  const JsonView both_ways = config["use_bidirectional_attention"];
  require_supported(both_ways.text_or("vision") == "vision", both_ways);
  config.set("final_logit_softcapping", 0.0F);  // Without the key, llama.cpp caps at 30.
  convert_caps(config);
  convert_window(config);
  std::vector<bool> windowed =
      config.layers_of_type("sliding_attention", config["sliding_window_pattern"]);
  windowed.back() = false;  // As `transformers` has it, whatever the list says.
  const GemmaHeads local{config.kv_heads, config.head_width};
  const GemmaHeads global = read_global_heads(config, windowed);
  const auto borrowers =
      static_cast<std::uint32_t>(config["num_kv_shared_layers"].integer(0, config.layers));
  const auto input_length =
      static_cast<std::uint32_t>(config["hidden_size_per_layer_input"].integer(0, largest_size));
  config.metadata().set_array(config.key("attention.sliding_window_pattern"), windowed);
  config.set("attention.shared_kv_layers", borrowers);
  config.set("embedding_length_per_layer_input", input_length);
  for (const std::string_view name :
       {"attention.key_length", "attention.value_length", "rope.dimension_count"}) {
    config.set(name, global.width);
    config.set(fmt::format("{}_swa", name), local.width);
  }

  config.head_width = global.width;
  DecoderMapper mapper(config, tensors, {.head_norms = true, .activation = "gelu_pytorch_tanh"});
  std::vector<std::uint32_t> kv_heads;
  std::vector<std::uint32_t> hidden;
  mapper.run([&](std::uint32_t layer) {
    const bool borrows = layer + borrowers >= config.layers;
    const bool keys_are_values = !windowed[layer] && config["attention_k_eq_v"].flag_or(false);
    config.kv_heads = kv_heads.emplace_back(windowed[layer] ? local.kv : global.kv);
    config.head_width = windowed[layer] ? local.width : global.width;
    hidden.push_back(size_of(config["intermediate_size"]) *
                     (borrows && config["use_double_wide_mlp"].flag_or(false) ? 2 : 1));
    add_gemma_layer(mapper, hidden.back(), borrows ? 1 : keys_are_values ? 2 : 3);
    if (borrows) {
      tensors.leave_out_own(mapper.from("self_attn.k_"));
      tensors.leave_out_own(mapper.from("self_attn.v_"));
    }
    if (config["enable_moe_block"].flag_or(false)) {
      add_gemma_experts(mapper, tensors);
    }
    if (input_length > 0) {
      tensors.add_linear(mapper.from("per_layer_input_gate"), mapper.to("inp_gate"),
                         {config.width, input_length});
      tensors.add_linear(mapper.from("per_layer_projection"), mapper.to("proj"),
                         {input_length, config.width});
      mapper.add_norm("post_per_layer_input_norm", "post_norm");
    }
    tensors.add(mapper.from("layer_scalar"), mapper.to("layer_output_scale.weight"), {1});
  });
  if (input_length > 0) {
    add_layer_inputs(config, mapper, tensors, input_length);
  }
  config.metadata().set_array(config.key("attention.head_count_kv"), kv_heads);
  config.metadata().set_array(config.key("feed_forward_length"), hidden);
}

void convert_gemma4_assistant(ModelConfig& config, TensorMapper& tensors) {
  convert_gemma4(config, tensors);
  const JsonView borrowers = config["num_kv_shared_layers"];
  require_supported(borrowers.integer(0, config.layers) == config.layers, borrowers);
  const std::int64_t state =
      config.set_size("embedding_length_out", config.whole["backbone_hidden_size"]);
  config.set("nextn_predict_layers", config.layers);
  tensors.add_head("pre_projection", "nextn.pre_projection", {2 * state, config.width}, false);
  tensors.add_head("post_projection", "nextn.post_projection", {config.width, state}, false);
  tensors.leave_out("masked_embedding.");
}

}  // namespace kamerton::hub
