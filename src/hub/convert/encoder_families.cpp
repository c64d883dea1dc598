// The families that descend from BERT.

#include <algorithm>

#include "base/error.h"
#include "hub/convert/families.h"

namespace kamerton::hub {
namespace {

/// Maps one layer's tensors.
struct EncoderLayer {
  void add(std::string_view from, std::string_view to, const Shape& shape, bool bias) const {
    tensors.add_linear(fmt::format("{}.{}.{}", stem, index, from),
                       fmt::format("blk.{}.{}", index, to), shape, bias);
  }

  TensorMapper& tensors;
  std::string_view stem;
  std::uint32_t index;
};

void set_layer_norm_epsilon(ModelConfig& config, const JsonView& value) {
  config.set("attention.layer_norm_epsilon", static_cast<float>(positive(value)));
}

void add_token_types(ModelConfig& config, TensorMapper& tensors) {
  const std::uint32_t types = size_of(config["type_vocab_size"]);
  config.metadata().set("tokenizer.ggml.token_type_count", types);
  tensors.add_linear("embeddings.token_type_embeddings", "token_types", {config.width, types});
}

/// The first `unused_positions` rows of the table of positions are left out.
void convert_post_norm(ModelConfig& config, TensorMapper& tensors, std::uint32_t unused_positions) {
  require_supported(config["hidden_act"].text_or("gelu") == "gelu", config["hidden_act"]);
  require_supported(config["position_embedding_type"].text_or("absolute") == "absolute",
                    config["position_embedding_type"]);
  require_supported(!config["is_decoder"].flag_or(false), config["is_decoder"]);
  config.make_encoder();
  set_layer_norm_epsilon(config, config["layer_norm_eps"]);
  const std::int64_t width = config.width;
  const std::uint32_t hidden = config.set_size("feed_forward_length", config["intermediate_size"]);
  config.set("context_length", config.context - unused_positions);

  tensors.add_token_table("embeddings.word_embeddings.weight", {width, config.tokens});
  tensors.add("embeddings.position_embeddings.weight", "position_embd.weight",
              {width, config.context}, {.skipped_rows = unused_positions});
  add_token_types(config, tensors);
  tensors.add_linear("embeddings.LayerNorm", "token_embd_norm", {width}, true);
  for (EncoderLayer layer{tensors, "encoder.layer", 0}; layer.index < config.layers;
       ++layer.index) {
    layer.add("attention.self.query", "attn_q", {width, width}, true);
    layer.add("attention.self.key", "attn_k", {width, width}, true);
    layer.add("attention.self.value", "attn_v", {width, width}, true);
    layer.add("attention.output.dense", "attn_output", {width, width}, true);
    layer.add("attention.output.LayerNorm", "attn_output_norm", {width}, true);
    layer.add("intermediate.dense", "ffn_up", {width, hidden}, true);
    layer.add("output.dense", "ffn_down", {hidden, width}, true);
    layer.add("output.LayerNorm", "layer_output_norm", {width}, true);
  }
}

void leave_out_training_heads(TensorMapper& tensors) {
  for (const std::string_view prefix :
       {"pooler.", "bert.pooler.", "roberta.pooler.", "cls.", "lm_head.", "head.", "decoder."}) {
    tensors.leave_out(prefix);
  }
}

/// The first of every so many layers has no window.
void convert_modern_bert_windows(ModelConfig& config) {
  config.set_size("attention.sliding_window", config["local_attention"]);
  const JsonView local = config["rope_parameters"]["sliding_attention"];
  require_supported(local["rope_type"].text_or("default") == "default", local["rope_type"]);
  require_supported(!config["rope_scaling"], config["rope_scaling"]);
  config.set("rope.freq_base_swa",
             static_cast<float>(positive(local["rope_theta"].or_else(config["local_rope_theta"]))));
  constexpr std::string_view key = "attention.sliding_window_pattern";
  const JsonView stated = config["global_attn_every_n_layers"];
  const std::uint32_t period = config.set_size(key, stated);
  if (config["layer_types"]) {
    const std::vector<bool> windows = config.layers_of_type("sliding_attention", stated);
    for (std::size_t layer = 0; layer < windows.size(); ++layer) {
      if (windows[layer] != (layer % period != 0)) {
        config.metadata().set_array(config.key(key), windows);
        return;
      }
    }
  }
}

}  // namespace

void convert_bert(ModelConfig& config, TensorMapper& tensors) {
  convert_post_norm(config, tensors, 0);
  if (config.ranks) {
    tensors.add_linear("pooler.dense", "cls", {config.width, config.width}, true);
    tensors.add_head("classifier", "cls.output", {config.width, 1}, true);
  }
  leave_out_training_heads(tensors);
}

void convert_roberta(ModelConfig& config, TensorMapper& tensors) {
  // Its positions count on from the id of the padding token.
  const std::int64_t padding = config["pad_token_id"].integer(0, config.context - std::int64_t{2});
  convert_post_norm(config, tensors, static_cast<std::uint32_t>(padding + 1));
  if (config.ranks) {
    tensors.add_head("classifier.dense", "cls", {config.width, config.width}, true);
    tensors.add_head("classifier.out_proj", "cls.output", {config.width, 1}, true);
  }
  leave_out_training_heads(tensors);
}

/// The publisher's own code has other names for the settings than `transformers` has.
void convert_nomic_bert(ModelConfig& config, TensorMapper& tensors) {
  for (const std::string_view name :
       {"prenorm", "causal", "use_rms_norm", "rotary_emb_interleaved"}) {
    require_supported(!config[name].flag_or(false), config[name]);
  }
  const auto require_value = [&](std::string_view name, double value) {
    require_supported(config[name].number_or(value) == value, config[name]);
  };
  require_value("moe_every_n_layers", 0);
  require_value("rotary_emb_fraction", 1);
  require_value("n_head", config.heads);
  require_supported(config["hidden_act"].text() == "silu", config["hidden_act"]);
  require_supported(config["activation_function"].text_or("swiglu") == "swiglu",
                    config["activation_function"]);
  config.make_encoder();
  set_layer_norm_epsilon(config, config["layer_norm_epsilon"].or_else(config["layer_norm_eps"]));
  require_supported(convert_rope(config, {.base_name = "rotary_emb_base"}).empty(),
                    config["rope_scaling"]);
  const std::int64_t width = config.width;
  const std::int64_t heads = std::int64_t{config.heads} * config.head_width;
  const std::uint32_t hidden = config.set_size("feed_forward_length", config["intermediate_size"]);

  tensors.add_token_table("embeddings.word_embeddings.weight", {width, config.tokens});
  add_token_types(config, tensors);
  tensors.add_linear("emb_ln", "token_embd_norm", {width}, true);
  for (EncoderLayer layer{tensors, "encoder.layers", 0}; layer.index < config.layers;
       ++layer.index) {
    layer.add("attn.Wqkv", "attn_qkv", {width, 3 * heads}, false);
    layer.add("attn.out_proj", "attn_output", {heads, width}, false);
    layer.add("norm1", "attn_output_norm", {width}, true);
    layer.add("mlp.fc11", "ffn_up", {width, hidden}, false);
    layer.add("mlp.fc12", "ffn_gate", {width, hidden}, false);
    layer.add("mlp.fc2", "ffn_down", {hidden, width}, false);
    layer.add("norm2", "layer_output_norm", {width}, true);
  }
  leave_out_training_heads(tensors);
}

void convert_modern_bert(ModelConfig& config, TensorMapper& tensors) {
  const JsonView activation = config["hidden_activation"];
  require_supported(activation.text() == "gelu" || activation.text() == "silu", activation);
  config.set("hidden_activation", activation.text());
  config.make_encoder();
  set_layer_norm_epsilon(config, config["norm_eps"]);
  require_supported(convert_rope(config, {.base_name = "global_rope_theta"}).empty(),
                    config["rope_parameters"]);
  convert_modern_bert_windows(config);
  const std::int64_t width = config.width;
  const std::int64_t hidden = config.set_size("feed_forward_length", config["intermediate_size"]);
  const bool norm_bias = config["norm_bias"].flag_or(false);
  const bool attention_bias = config["attention_bias"].flag_or(false);
  const bool mlp_bias = config["mlp_bias"].flag_or(false);

  tensors.add_token_table("embeddings.tok_embeddings.weight", {width, config.tokens});
  tensors.add_linear("embeddings.norm", "token_embd_norm", {width}, norm_bias);
  for (EncoderLayer layer{tensors, "layers", 0}; layer.index < config.layers; ++layer.index) {
    if (layer.index > 0) {
      layer.add("attn_norm", "attn_norm", {width}, norm_bias);
    }
    layer.add("attn.Wqkv", "attn_qkv", {width, 3 * width}, attention_bias);
    layer.add("attn.Wo", "attn_output", {width, width}, attention_bias);
    layer.add("mlp_norm", "ffn_norm", {width}, norm_bias);
    layer.add("mlp.Wi", "ffn_up", {width, 2 * hidden}, mlp_bias);
    layer.add("mlp.Wo", "ffn_down", {hidden, width}, mlp_bias);
  }
  tensors.add_linear("final_norm", "output_norm", {width}, norm_bias);
  if (config.ranks) {
    const JsonView pooling = config["classifier_pooling"];
    require_supported(pooling.text() == "mean" || pooling.text() == "cls", pooling);
    const std::string_view curve = config["classifier_activation"].text_or("gelu");
    require_supported(curve == "gelu" || curve == "silu", config["classifier_activation"]);
    config.set("classifier.activation", curve);
    require_supported(!norm_bias, config["norm_bias"]);
    config.set("classifier.pooling_type", pooling.text() == "mean" ? mean_pooling : cls_pooling);
    tensors.add_head("head.dense", "cls", {width, width}, config["classifier_bias"].flag_or(false));
    tensors.add_head("head.norm", "cls.norm", {width}, false);
    tensors.add_head("classifier", "cls.output", {width, 1}, true);
  }
  leave_out_training_heads(tensors);
}

}  // namespace kamerton::hub
