// The families that mix recurrent layers with attention.

#include <algorithm>
#include <array>
#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"
#include "hub/convert/decoder_mapper.h"
#include "hub/convert/families.h"

namespace kamerton::hub {
namespace {

struct DeltaHeads {
  explicit DeltaHeads(ModelConfig& config)
      : keys(config.set_size("ssm.group_count", config["linear_num_key_heads"])),
        key_width(config.set_size("ssm.state_size", config["linear_key_head_dim"])),
        values(config.set_size("ssm.time_step_rank", config["linear_num_value_heads"])),
        value_width(size_of(config["linear_value_head_dim"], largest_size / values)),
        taps(config.set_size("ssm.conv_kernel", config["linear_conv_kernel_dim"])) {
    if (values % keys != 0) {
      config["linear_num_key_heads"].reject("a divisor of linear_num_value_heads");
    }
    config.set("ssm.inner_size", static_cast<std::uint32_t>(values * value_width));
  }

  /// A checkpoint keeps together the value heads that share a key head, and GGUF cycles through the
  /// key heads. This reorders the heads, of `width` elements each, that end a dimension.
  [[nodiscard]] Reorder cycled(std::int64_t width) const {
    return [*this, width](std::int64_t length) {
      Order order(length);
      std::iota(order.begin(), order.end(), 0);
      const std::int64_t first = length - values * width;
      for (std::int64_t index = 0; index < values * width; ++index) {
        const std::int64_t head = index / width;
        order[first + index] =
            first + (head % keys * (values / keys) + head / keys) * width + index % width;
      }
      return order;
    };
  }

  /// Qwen3-Next merges queries, keys, values and gates, with all of one key head's together. This
  /// picks those of each kind from `first` to `end`, kind by kind.
  [[nodiscard]] Reorder merged_kinds(int first, int end) const {
    return [*this, first, end](std::int64_t length) {
      const std::int64_t group = values / keys * value_width;
      const std::array starts{std::int64_t{0}, key_width, 2 * key_width, 2 * key_width + group,
                              length / keys};
      Order order;
      for (int kind = first; kind < end; ++kind) {
        for (std::int64_t row = 0; row < length; ++row) {
          if (const std::int64_t within = row % starts.back();
              within >= starts[kind] && within < starts[kind + 1]) {
            order.push_back(row);
          }
        }
      }
      return order;
    };
  }

  std::int64_t keys;
  std::int64_t key_width;
  std::int64_t values;
  std::int64_t value_width;
  std::int64_t taps;
};

/// With `merged`, it is Qwen3-Next's, whose heads keep their order in GGUF.
void add_delta_net(const DecoderMapper& mapper, TensorMapper& tensors, const DeltaHeads& heads,
                   std::int64_t width, bool merged) {
  const auto add = [&](std::string_view from, std::string_view to, const Shape& shape,
                       const TensorEdits& edits) {
    tensors.add(mapper.from("linear_attn.").append(from), mapper.to(to), shape, edits);
  };
  const std::int64_t values = heads.values * heads.value_width;
  const std::int64_t channels = 2 * heads.keys * heads.key_width + values;
  const Reorder whole_heads = merged ? Reorder() : heads.cycled(heads.value_width);
  const Reorder one_per_head = merged ? Reorder() : heads.cycled(1);
  if (merged) {
    const std::string all = mapper.from("linear_attn.in_proj_qkvz.weight");
    tensors.add_rows(all, mapper.to("attn_qkv.weight"), {width, channels + values},
                     heads.merged_kinds(0, 3));
    tensors.add_rows(all, mapper.to("attn_gate.weight"), {width, channels + values},
                     heads.merged_kinds(3, 4));
    add("in_proj_ba.weight", "ssm_ba.weight", {width, 2 * heads.values}, {});
  } else {
    add("in_proj_qkv.weight", "attn_qkv.weight", {width, channels}, {whole_heads});
    add("in_proj_z.weight", "attn_gate.weight", {width, values}, {whole_heads});
    add("in_proj_a.weight", "ssm_alpha.weight", {width, heads.values}, {one_per_head});
    add("in_proj_b.weight", "ssm_beta.weight", {width, heads.values}, {one_per_head});
  }
  add("conv1d.weight", "ssm_conv1d.weight", {heads.taps, channels}, {whole_heads});
  add("A_log", "ssm_a", {heads.values}, {.rows = one_per_head, .value = decay_rate_of});
  add("dt_bias", "ssm_dt.bias", {heads.values}, {one_per_head});
  add("norm.weight", "ssm_norm.weight", {heads.value_width}, {});
  add("out_proj.weight", "ssm_out.weight", {values, width}, {.columns = whole_heads});
}

/// `add_tensors` is as for DecoderMapper::add_mtp_head, less the embedding's norm.
void add_qwen_head(ModelConfig& config, DecoderMapper& mapper, std::vector<bool> recurrent,
                   const std::function<void()>& add_tensors) {
  const bool added = mapper.add_mtp_head(DecoderMapper::HeadPlace::apart, [&] {
    mapper.add_norm("pre_fc_norm_embedding", mapper.to("nextn.enorm"), config.width);
    add_tensors();
  });
  // A period describes the layers before the head, but a list has an entry for every block.
  if (const std::string list = config.key("attention.recurrent_layers");
      added && config.metadata().contains(list)) {
    recurrent.push_back(false);
    config.metadata().set_array(list, recurrent);
  }
}

constexpr DecoderLayout qwen35_layout{.head_norms = true,
                                      .gated_attention = true,
                                      .rope = {.may_be_partial = true},
                                      .offset_norms = true};

void add_qwen_experts(const ModelConfig& config, TensorMapper& tensors, DecoderMapper& mapper,
                      std::uint32_t shared_width) {
  mapper.add_experts();
  mapper.add_feed_forward(shared_width, "shared_expert.", "_shexp");
  tensors.add_linear(mapper.from("mlp.shared_expert_gate"), mapper.to("ffn_gate_inp_shexp"),
                     {config.width});
}

void convert_qwen35_family(ModelConfig& config, TensorMapper& tensors, bool experts,
                           bool merged = false) {
  const DeltaHeads heads(config);
  const std::vector<bool> recurrent =
      config.layers_of_type("linear_attention", config["full_attention_interval"]);
  config.set_pattern("full_attention_interval", "attention.recurrent_layers", recurrent);
  if (!merged) {
    convert_rope_sections(config);
  }
  const std::uint32_t hidden =
      experts ? config.set_size("expert_shared_feed_forward_length",
                                config["shared_expert_intermediate_size"])
              : config.set_size("feed_forward_length", config["intermediate_size"]);
  DecoderMapper mapper(config, tensors, qwen35_layout);
  const auto add_layer = [&](bool is_recurrent) {
    mapper.add_norm("input_layernorm", "attn_norm");
    if (is_recurrent) {
      add_delta_net(mapper, tensors, heads, config.width, merged);
    } else {
      mapper.add_attention();
    }
    mapper.add_norm("post_attention_layernorm", "post_attention_norm");
    if (experts) {
      add_qwen_experts(config, tensors, mapper, hidden);
    } else {
      mapper.add_feed_forward(hidden);
    }
  };
  mapper.run([&](std::uint32_t layer) { add_layer(recurrent[layer]); });
  add_qwen_head(config, mapper, recurrent, [&] {
    const std::int64_t width = config.width;
    add_layer(false);
    tensors.add_linear("fc", mapper.to("nextn.eh_proj"), {2 * width, width});
    mapper.add_norm("pre_fc_norm_hidden", mapper.to("nextn.hnorm"), width);
    mapper.add_norm("norm", mapper.to("nextn.shared_head_norm"), width);
  });
}

/// What Qwen 4 adds to Qwen3.5.
class Qwen4Mapper {
 public:
  Qwen4Mapper(ModelConfig& config, TensorMapper& tensors, DecoderMapper& mapper)
      : config_(config),
        tensors_(tensors),
        mapper_(mapper),
        streams_(config.set_size("hyper_connection.count", config["hc_count"])),
        rank_(config.set_size("hyper_connection.low_rank", config["hc_lowrank"])),
        width_(streams_ * config.width) {}

  /// What reads the residual's streams and, for a block, what writes to them.
  void add_connection(const std::string& from, const std::string& to, bool writes) {
    mapper_.add_norm(from + "hc_norm", to + "norm", width_);
    tensors_.add_linear(from + "input_mix_weight_down", to + "down", {width_, rank_});
    tensors_.add_linear(from + "input_mix_weight_up", to + "up", {rank_, width_});
    if (writes) {
      tensors_.add_linear(from + "block_inject_weight", to + "inject", {width_, streams_});
    }
  }

  /// What joins the MTP head's layer to the model.
  void add_head_ends() {
    tensors_.add_side_by_side("fc_embedding.weight", "fc_hidden.weight",
                              mapper_.to("nextn.eh_proj.weight"), {config_.width, config_.width});
    mapper_.add_norm("pre_fc_norm_hidden", mapper_.to("nextn.hnorm"), width_);
    add_connection("hyper_connection_mixer.", mapper_.to("nextn.hc_head_"), false);
  }

  /// Returns the length of its spans.
  std::uint32_t add_indexer() {
    require_supported(config_["indexer_kv_heads"].number() == 1, config_["indexer_kv_heads"]);
    const std::int64_t heads =
        config_.set_size("attention.indexer.head_count", config_["indexer_n_heads"]);
    const std::int64_t width =
        config_.set_size("attention.indexer.key_length", config_["indexer_head_dim"]);
    config_.set_size("attention.indexer.top_k", config_["indexer_budget"]);
    const std::string from = mapper_.from("self_attn.indexer.");
    const std::string to = mapper_.to("indexer.");
    const std::string both = from + "index_qk_proj.weight";
    const Shape shape{config_.width, (heads + 1) * width};
    tensors_.add_slices(both, to + "q_proj.weight", shape, {0, heads * width});
    tensors_.add_slices(both, to + "k_proj.weight", shape, {heads * width, width});
    mapper_.add_norm(from + "q_layernorm", to + "q_norm", width);
    mapper_.add_norm(from + "k_layernorm", to + "k_norm", width);
    return size_of(config_["indexer_compress_ratio"]);
  }

  void add_ngrams(std::uint32_t layer) {
    config_.metadata().set_array(config_.key("ple.layers"), std::vector{layer});
    const std::int64_t width = size_of(config_["ple_embed_dim"].or_else(config_["hidden_size"]));
    add_ngram_table(width);
    const std::string from = mapper_.from("ple.");
    const std::string to = mapper_.to("ple_");
    tensors_.add_linear(from + "key_proj", to + "key", {width, width_});
    tensors_.add_linear(from + "value_proj", to + "value", {width, config_.width});
    for (const char* norm : {"norm_key", "norm_query", "norm_conv"}) {
      mapper_.add_norm(from + norm, to + norm, width_);
    }
    tensors_.add_linear(
        from + "conv1d", to + "conv1d",
        {config_.set_size("ple.conv_kernel", config_["ple_conv_kernel_size"]), width_});
  }

 private:
  void add_ngram_table(std::int64_t width) {
    const std::int64_t length = config_.set_size("ple.ngram_size", config_["ngram_size"]);
    const std::int64_t heads =
        (length - 1) * config_.set_size("ple.heads_per_ngram", config_["heads_per_ngram"]);
    if (heads == 0 || width % heads != 0) {
      config_["heads_per_ngram"].reject("a number of heads that can share ple_embed_dim");
    }
    config_.set("embedding_length_per_layer_input", static_cast<std::uint32_t>(width / heads));
    const JsonView ends = config_["eos_token_id"];
    const JsonView separator = ends.is_list() && !ends.items().empty() ? ends.items()[0] : ends;
    config_.set("ple.eos_token_id",
                static_cast<std::uint32_t>(separator.integer(0, config_.tokens - 1)));
    const std::string from = mapper_.from("ple.ple_embedding.");
    const auto set_list = [&](std::string_view key, const char* name, std::int64_t count) {
      config_.metadata().set_array(config_.key(key), tensors_.take_integers(from + name, count));
    };
    set_list("ple.layer_multipliers", "layer_multipliers", length);
    set_list("ple.head_offsets", "ngram_heads_offsets", heads);
    set_list("ple.head_vocab_sizes", "ngram_heads_vocab_sizes", heads);
    tensors_.add_shards(from + "ngram_embedding", "per_layer_token_embd.weight", width / heads);
  }

  ModelConfig& config_;
  TensorMapper& tensors_;
  DecoderMapper& mapper_;
  std::int64_t streams_;
  std::int64_t rank_;
  std::int64_t width_;  ///< Of all the streams.
};

/// Older files list the attention layers instead of every layer's type.
std::vector<bool> lfm2_conv_layers(const ModelConfig& config) {
  if (config["layer_types"]) {
    // LFM2.5-Audio's detokenizer, which has an output size, has a window in all its attention.
    return config.layers_of_type("conv", config["layer_types"],
                                 config["output_size"] ? "sliding_attention" : "full_attention");
  }
  std::vector<bool> conv(config.layers, static_cast<bool>(config["full_attn_idxs"]));
  for (const JsonView& layer : config["full_attn_idxs"].items()) {
    conv[layer.integer(0, config.layers - 1)] = false;
  }
  return conv;
}

constexpr DecoderLayout lfm2_layout{.head_norms = true,
                                    .attention_output = "out_proj",
                                    .head_norm = "layernorm",
                                    .feed_forward = "feed_forward.",
                                    .gate_up_down = {"w1", "w3", "w2"},
                                    .final_norm = "embedding_norm",
                                    .output_norm = "token_embd_norm"};

void convert_lfm_family(ModelConfig& config, TensorMapper& tensors, const DecoderLayout& layout,
                        const std::vector<bool>& conv, std::uint32_t hidden,
                        std::uint32_t dense_layers) {
  require_supported(!config["conv_bias"].flag_or(false), config["conv_bias"]);
  std::vector<std::int32_t> kv_heads;
  kv_heads.reserve(conv.size());
  for (const bool is_conv : conv) {
    kv_heads.push_back(is_conv ? 0 : static_cast<std::int32_t>(config.kv_heads));
  }
  config.metadata().set_array(config.key("attention.head_count_kv"), kv_heads);
  config.set("feed_forward_length", hidden);
  const std::int64_t taps = config.set_size("shortconv.l_cache", config["conv_L_cache"]);
  const std::int64_t width = config.width;
  DecoderMapper mapper(config, tensors, layout);
  mapper.run([&](std::uint32_t layer) {
    mapper.add_norm("operator_norm", "attn_norm");
    if (conv[layer]) {
      tensors.add_linear(mapper.from("conv.in_proj"), mapper.to("shortconv.in_proj"),
                         {width, 3 * width});
      tensors.add_linear(mapper.from("conv.conv"), mapper.to("shortconv.conv"), {taps, width});
      tensors.add_linear(mapper.from("conv.out_proj"), mapper.to("shortconv.out_proj"),
                         {width, width});
    } else {
      mapper.add_attention();
    }
    if (!conv[layer] && config["use_attention_gate"].flag_or(false)) {
      tensors.add_linear(mapper.from("self_attn.gate_proj"), mapper.to("attn_gate"),
                         {width, config.heads});
    }
    if (config["use_sandwich_norm"].flag_or(false)) {
      mapper.add_norm("post_operator_norm", "post_attention_norm");
      mapper.add_norm("post_ffn_norm", "post_ffw_norm");
    }
    mapper.add_norm("ffn_norm", "ffn_norm");
    if (layer < dense_layers) {
      mapper.add_feed_forward(hidden);
    } else {
      mapper.add_experts();
      tensors.add(mapper.from("feed_forward.expert_bias"), mapper.to("exp_probs_b.bias"),
                  {size_of(config["num_experts"])});
    }
  });
}

}  // namespace

void convert_qwen3_next(ModelConfig& config, TensorMapper& tensors) {
  require_experts_throughout(config);
  convert_qwen35_family(config, tensors, true, true);
}

void convert_qwen35(ModelConfig& config, TensorMapper& tensors) {
  convert_qwen35_family(config, tensors, false);
}

void convert_qwen35_moe(ModelConfig& config, TensorMapper& tensors) {
  convert_qwen35_family(config, tensors, true);
}

void convert_qwen4_exp(ModelConfig& config, TensorMapper& tensors) {
  // GGUF has no key for the gate, and room for one table of n-grams.
  require_supported(config["output_gate_type"].text_or("") == "sigmoid",
                    config["output_gate_type"]);
  const std::vector<JsonView> ngram_layers = config["ple_layer_ids"].items();
  require_supported(ngram_layers.size() <= 1, config["ple_layer_ids"]);
  const DeltaHeads heads(config);
  const std::vector<bool> recurrent = config.layers_of_type(
      "linear_attention", config["full_attention_interval"], "indexed_attention");
  config.set_pattern("full_attention_interval", "attention.recurrent_layers", recurrent);
  convert_rope_sections(config);
  const std::uint32_t shared_width = config.set_size("expert_shared_feed_forward_length",
                                                     config["shared_expert_intermediate_size"]);
  DecoderLayout layout = qwen35_layout;
  layout.final_norm = "";
  DecoderMapper mapper(config, tensors, layout);
  Qwen4Mapper extras(config, tensors, mapper);
  std::vector<std::uint32_t> spans;
  // Returns the length of its indexer's spans, or 0.
  const auto add_layer = [&](bool is_recurrent) {
    extras.add_connection(mapper.from("attn_hyper_connection."), mapper.to("hc_attn_"), true);
    if (is_recurrent) {
      add_delta_net(mapper, tensors, heads, config.width, false);
    } else {
      mapper.add_attention();
    }
    const std::uint32_t span = is_recurrent ? 0 : extras.add_indexer();
    extras.add_connection(mapper.from("mlp_hyper_connection."), mapper.to("hc_ffn_"), true);
    add_qwen_experts(config, tensors, mapper, shared_width);
    return span;
  };
  mapper.run([&](std::uint32_t layer) {
    if (!ngram_layers.empty() && size_of(ngram_layers[0], config.layers) == layer + 1) {
      extras.add_ngrams(layer);
    }
    spans.push_back(add_layer(recurrent[layer]));
  });
  extras.add_connection("hyper_connection_mixer.", "output_hc_", false);
  add_qwen_head(config, mapper, recurrent, [&] {
    extras.add_head_ends();
    spans.push_back(add_layer(false));
  });
  config.metadata().set_array(config.key("attention.compress_ratios"), spans);
}

void convert_lfm2(ModelConfig& config, TensorMapper& tensors) {
  std::uint32_t hidden = size_of(config["block_ff_dim"].or_else(config["intermediate_size"]));
  if (config["block_auto_adjust_ff_dim"].flag_or(true)) {
    const std::uint32_t two_thirds = 2 * hidden / 3;
    const double scaled = two_thirds * config["block_ffn_dim_multiplier"].number_or(1);
    const std::uint32_t multiple = size_of(config["block_multiple_of"]);
    hidden = divide_up(static_cast<std::uint32_t>(std::clamp<double>(scaled, 1, largest_size)),
                       multiple) *
             multiple;
  }
  convert_lfm_family(config, tensors, lfm2_layout, lfm2_conv_layers(config), hidden, config.layers);
}

void convert_lfm2_moe(ModelConfig& config, TensorMapper& tensors) {
  require_supported(config["use_expert_bias"].flag_or(true), config["use_expert_bias"]);
  const auto dense_layers =
      static_cast<std::uint32_t>(config["num_dense_layers"].integer(0, config.layers));
  config.set("leading_dense_block_count", dense_layers);
  config.set("expert_gating_func", sigmoid_gating);
  if (const JsonView scale = config["routed_scaling_factor"]; scale.number_or(1) != 1) {
    config.set("expert_weights_scale", static_cast<float>(positive(scale)));
  }
  convert_lfm_family(config, tensors, lfm2_layout, lfm2_conv_layers(config),
                     size_of(config["intermediate_size"]), dense_layers);
}

void convert_lfm3(ModelConfig& config, TensorMapper& tensors) {
  const JsonView types = config["layer_types"];
  convert_window(config);
  config.metadata().set_array(config.key("attention.sliding_window_pattern"),
                              config.layers_of_type("sliding_attention", types, "conv"));
  convert_lfm_family(config, tensors,
                     {.head_norms = true,
                      .feed_forward = lfm2_layout.feed_forward,
                      .gate_up_down = lfm2_layout.gate_up_down,
                      .final_norm = lfm2_layout.final_norm},
                     config.layers_of_type("conv", types, "sliding_attention"),
                     size_of(config["intermediate_size"]), config.layers);
}

}  // namespace kamerton::hub
