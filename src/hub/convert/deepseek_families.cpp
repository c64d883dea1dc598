// DeepSeek, and the GLM models that share its experts or its latent attention.

#include <functional>

#include "hub/convert/decoder_mapper.h"
#include "hub/convert/families.h"

namespace kamerton::hub {
namespace {

/// Newer files list each layer's type, and GGUF can only count the dense ones that lead.
std::uint32_t count_dense_layers(const ModelConfig& config) {
  const JsonView types = config["mlp_layer_types"];
  if (!types) {
    return static_cast<std::uint32_t>(config["first_k_dense_replace"].integer(0, config.layers));
  }
  std::uint32_t dense = 0;
  for (std::uint32_t layer = 0; const JsonView& type : types.items()) {
    require_supported(type.text() == "sparse" || (type.text() == "dense" && dense++ == layer),
                      type);
    ++layer;
  }
  return dense;
}

struct ExpertLayers {
  std::string_view feed_forward_norm;  ///< In GGUF.
  bool sigmoid = true;                 ///< The router then has a bias too.
  std::function<void()> add_attention;
};

/// A few dense layers, and then experts beside shared ones.
void map_expert_layers(ModelConfig& config, TensorMapper& tensors, DecoderMapper& mapper,
                       const ExpertLayers& form) {
  require_supported(config["moe_layer_freq"].number_or(1) == 1, config["moe_layer_freq"]);
  const std::uint32_t dense_layers = count_dense_layers(config);
  const std::uint32_t hidden = config.set_size("feed_forward_length", config["intermediate_size"]);
  const std::int64_t shared = config.set_size("expert_shared_count", config["n_shared_experts"]);
  config.set("leading_dense_block_count", dense_layers);
  convert_routing(config, form.sigmoid);
  const Shape experts = mapper.set_expert_keys();
  const auto add_layer = [&](std::uint32_t layer) {
    mapper.add_norm("input_layernorm", "attn_norm");
    form.add_attention();
    mapper.add_norm("post_attention_layernorm", form.feed_forward_norm);
    if (layer < dense_layers) {
      mapper.add_feed_forward(hidden);
      return;
    }
    mapper.add_experts();
    if (form.sigmoid) {
      mapper.add_choice_bias(experts[2]);
    }
    mapper.add_feed_forward(shared * experts[1], "shared_experts.", "_shexp");
  };
  mapper.run(add_layer);
  mapper.add_mtp_head(DecoderMapper::HeadPlace::last_layer, [&] {
    add_layer(config.layers);
    tensors.add_linear(mapper.from("eh_proj"), mapper.to("nextn.eh_proj"),
                       {std::int64_t{2} * config.width, config.width});
    mapper.add_norm("enorm", "nextn.enorm");
    mapper.add_norm("hnorm", "nextn.hnorm");
    mapper.add_norm("shared_head.norm", "nextn.shared_head_norm");
  });
}

struct LatentHeads {
  /// In GGUF, the usual keys describe the cache: one head, whose values are the latent.
  explicit LatentHeads(ModelConfig& config)
      : rank(config.set_size("attention.kv_lora_rank", config["kv_lora_rank"])),
        query_rank(config["q_lora_rank"] ? size_of(config["q_lora_rank"]) : 0),
        plain_width(size_of(config["qk_nope_head_dim"], widest_head)),
        rope_width(size_of(config["qk_rope_head_dim"], widest_head)),
        value_width(config.set_size("attention.value_length_mla", config["v_head_dim"])) {
    require_supported(config["rope_interleave"].flag_or(true), config["rope_interleave"]);
    require_supported(config.kv_heads == config.heads, config["num_key_value_heads"]);
    config.head_width = rope_width;
    config.set("attention.head_count_kv", std::uint32_t{1});
    config.set("attention.q_lora_rank", query_rank);
    config.set("attention.key_length", rank + rope_width);
    config.set("attention.value_length", rank);
    config.set("attention.key_length_mla", plain_width + rope_width);
  }

  std::uint32_t rank;
  std::uint32_t query_rank;
  std::uint32_t plain_width;
  std::uint32_t rope_width;
  std::uint32_t value_width;
};

void map_latent_attention(const ModelConfig& config, TensorMapper& tensors, DecoderMapper& mapper,
                          const LatentHeads& sizes) {
  const auto from = [&](std::string_view name) { return mapper.from("self_attn.").append(name); };
  const bool bias = config["attention_bias"].flag_or(false);
  const std::int64_t heads = config.heads;
  const std::int64_t queries = heads * (sizes.plain_width + sizes.rope_width);
  if (sizes.query_rank == 0) {
    tensors.add_linear(from("q_proj"), mapper.to("attn_q"), {config.width, queries});
  } else {
    tensors.add_linear(from("q_a_proj"), mapper.to("attn_q_a"), {config.width, sizes.query_rank},
                       bias);
    mapper.add_norm(from("q_a_layernorm"), mapper.to("attn_q_a_norm"), sizes.query_rank);
    tensors.add_linear(from("q_b_proj"), mapper.to("attn_q_b"), {sizes.query_rank, queries});
  }
  tensors.add_linear(from("kv_a_proj_with_mqa"), mapper.to("attn_kv_a_mqa"),
                     {config.width, sizes.rank + sizes.rope_width}, bias);
  mapper.add_norm(from("kv_a_layernorm"), mapper.to("attn_kv_a_norm"), sizes.rank);
  const Shape both{sizes.rank, sizes.plain_width + sizes.value_width, heads};
  tensors.add_slices(from("kv_b_proj.weight"), mapper.to("attn_k_b.weight"), both,
                     {.rows = sizes.plain_width, .transposed = true});
  tensors.add_slices(from("kv_b_proj.weight"), mapper.to("attn_v_b.weight"), both,
                     {.first_row = sizes.plain_width, .rows = sizes.value_width});
  tensors.add_linear(from("o_proj"), mapper.to("attn_output"),
                     {heads * sizes.value_width, config.width}, bias);
}

/// With `mscale_all_dim`, YaRN lengthens whole heads. GGUF's one key for that implies that the
/// rotated parts get no further factor.
void convert_head_growth(ModelConfig& config) {
  const JsonView rope = config["rope_scaling"].or_else(config["rope_parameters"]);
  const JsonView weight = rope["mscale_all_dim"];
  if (weight.number_or(0) == 0) {
    return;
  }
  const JsonView type = rope["rope_type"].or_else(rope["type"]);
  require_supported(type.text_or("default") == "yarn", type);
  require_supported(rope["mscale"].number_or(0) == weight.number(), rope["mscale"]);
  require_supported(rope["attention_factor"].number_or(1) == 1, rope["attention_factor"]);
  config.metadata().erase(config.key("rope.scaling.attn_factor"));
  config.set("rope.scaling.yarn_log_multiplier", static_cast<float>(0.1 * positive(weight)));
}

void convert_latent_family(ModelConfig& config, TensorMapper& tensors, bool sigmoid) {
  const LatentHeads sizes(config);
  DecoderMapper mapper(config, tensors, {});
  convert_head_growth(config);
  map_expert_layers(
      config, tensors, mapper,
      {"ffn_norm", sigmoid, [&] { map_latent_attention(config, tensors, mapper, sizes); }});
}

}  // namespace

void convert_deepseek_v2(ModelConfig& config, TensorMapper& tensors) {
  convert_latent_family(config, tensors, false);
}

void convert_deepseek_v3(ModelConfig& config, TensorMapper& tensors) {
  convert_latent_family(config, tensors, true);
}

void convert_glm4_moe(ModelConfig& config, TensorMapper& tensors) {
  DecoderMapper mapper(config, tensors,
                       {.always_qkv_bias = config["attention_bias"].flag_or(false),
                        .head_norms = config["use_qk_norm"].flag_or(false),
                        .rope = {.may_be_partial = true}});
  map_expert_layers(config, tensors, mapper,
                    {"post_attention_norm", true, [&] { mapper.add_attention(); }});
}

}  // namespace kamerton::hub
