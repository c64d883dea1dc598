#include "hub/convert/decoder_mapper.h"

#include "base/error.h"

namespace kamerton::hub {
namespace {

/// Puts side by side the elements of a RoPE pair, which lie half a head apart.
Order adjacent_pairs(std::int64_t head_width, std::int64_t rows) {
  Order order(rows);
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t within = row % head_width;
    order[row] = row - within + within / 2 + within % 2 * (head_width / 2);
  }
  return order;
}

}  // namespace

DecoderMapper::DecoderMapper(ModelConfig& config, TensorMapper& tensors,
                             const DecoderLayout& layout)
    : config_(config),
      tensors_(tensors),
      layout_(layout),
      rope_divisors_(layout.rotates ? convert_rope(config, layout.rope) : RopeDivisors()) {
  const JsonView activation = config["hidden_activation"].or_else(config["hidden_act"]);
  require_supported(activation.text_or(layout.activation) == layout.activation, activation);
  const JsonView epsilon =
      config["layer_norm_epsilon"].or_else(config["rms_norm_eps"]).or_else(config["norm_eps"]);
  config.set("attention.layer_norm_rms_epsilon", static_cast<float>(epsilon.number_or(1e-6)));
}

void DecoderMapper::run(const std::function<void(std::uint32_t)>& add_layer) {
  const Shape table{config_.width, config_.tokens};
  tensors_.add_token_table(fmt::format("{}.weight", layout_.token_table), table);
  add_layers(add_layer);
  tensors_.add_output(table, config_.tied_output);
}

void DecoderMapper::add_layers(const std::function<void(std::uint32_t)>& add_layer) {
  for (const auto& [name, divisors] : rope_divisors_) {
    tensors_.add_values(name, divisors);
  }
  for (layer_ = 0; layer_ < config_.layers; ++layer_) {
    add_layer(layer_);
  }
  if (!layout_.final_norm.empty()) {
    add_norm(std::string(layout_.final_norm), std::string(layout_.output_norm), config_.width);
  }
}

bool DecoderMapper::add_mtp_head(HeadPlace place, const std::function<void()>& add_tensors) {
  const bool apart = place == HeadPlace::apart;
  layer_ = config_.layers;
  first_layer_ = apart ? layer_ : 0;
  const std::string prefix = apart ? "mtp." : tensors_.text_prefix();
  const std::string start = apart ? prefix : prefix + from("");
  if (!tensors_.has_any(start)) {
    return false;
  }
  bool added = true;
  try {
    tensors_.add_part(prefix, add_tensors);
    config_.set("block_count", config_.layers + 1);
    config_.set("nextn_predict_layers", std::uint32_t{1});
  } catch (const FileError& error) {
    config_.note(fmt::format("the MTP head is left out: {}", error.what()));
    added = false;
  }
  tensors_.leave_out(start);  // With any copies of the token table and the output matrix.
  return added;
}

std::string DecoderMapper::from(std::string_view name) const {
  return fmt::format("layers.{}.{}", layer_ - first_layer_, name);
}

std::string DecoderMapper::to(std::string_view name) const {
  return fmt::format("blk.{}.{}", layer_, name);
}

void DecoderMapper::add_norm(std::string_view source, std::string_view target) {
  add_norm(from(source), to(target), config_.width);
}

void DecoderMapper::add_norm(const std::string& source, const std::string& target,
                             std::int64_t length) {
  TensorEdits edits;
  if (layout_.offset_norms) {
    edits.value = [](float weight) { return weight + 1; };
  }
  tensors_.add(source + ".weight", target + ".weight", {length}, edits);
}

void DecoderMapper::add_attention(int count) {
  const std::int64_t width = config_.width;
  const std::int64_t head = config_.head_width;
  const std::int64_t queries = config_.heads * head;
  const std::int64_t keys = config_.kv_heads * head;
  const bool all_biases = config_["attention_bias"].flag_or(false) && !layout_.always_qkv_bias;
  const bool bias = all_biases || layout_.always_qkv_bias;
  TensorEdits rotary;
  if (layout_.adjacent_rope_pairs) {
    rotary.rows = std::bind_front(adjacent_pairs, head);
  }
  const std::string stem = from(layout_.attention);
  tensors_.add_linear(stem + "q_proj", to("attn_q"),
                      {width, layout_.gated_attention ? 2 * queries : queries}, bias, rotary);
  if (count > 1) {
    tensors_.add_linear(stem + "k_proj", to("attn_k"), {width, keys}, bias, rotary);
  }
  if (count > 2) {
    tensors_.add_linear(stem + "v_proj", to("attn_v"), {width, keys}, bias);
  }
  if (layout_.head_norms) {
    add_norm((stem + "q_").append(layout_.head_norm), to("attn_q_norm"), head);
  }
  if (layout_.head_norms && count > 1) {
    add_norm((stem + "k_").append(layout_.head_norm), to("attn_k_norm"), head);
  }
  tensors_.add_linear(stem + std::string(layout_.attention_output), to("attn_output"),
                      {queries, width}, all_biases);
}

void DecoderMapper::add_feed_forward(std::int64_t hidden, std::string_view source,
                                     std::string_view suffix) {
  const auto add = [&](int part, std::string_view target, const Shape& shape) {
    tensors_.add_linear(
        from(layout_.feed_forward).append(source).append(layout_.gate_up_down[part]),
        to(target).append(suffix), shape, config_["mlp_bias"].flag_or(false));
  };
  if (!layout_.gate_up_down[0].empty()) {
    add(0, "ffn_gate", {config_.width, hidden});
  }
  add(1, "ffn_up", {config_.width, hidden});
  add(2, "ffn_down", {hidden, config_.width});
}

Shape DecoderMapper::set_expert_keys() {
  const std::uint32_t experts =
      config_.set_size("expert_count", config_["n_routed_experts"]
                                           .or_else(config_["num_experts"])
                                           .or_else(config_["num_local_experts"]));
  config_.set("expert_used_count",
              size_of(config_["top_k_experts"].or_else(config_["num_experts_per_tok"]), experts));
  const std::uint32_t hidden = config_.set_size("expert_feed_forward_length",
                                                config_["moe_intermediate_size"]
                                                    .or_else(config_["expert_intermediate_size"])
                                                    .or_else(config_["intermediate_size"]));
  if (!config_["norm_topk_prob"].flag_or(true)) {
    config_.set("expert_weights_norm", false);
  }
  return {config_.width, hidden, experts};
}

void DecoderMapper::add_experts(std::uint32_t row_width) {
  Shape shape = set_expert_keys();
  shape[0] = row_width != 0 ? row_width : shape[0];
  const std::string stem = from(layout_.feed_forward);
  tensors_.add_linear(stem + "gate", to("ffn_gate_inp"), {config_.width, shape[2]});
  tensors_.add_experts(stem + "experts.", to(""), shape, layout_.gate_up_down);
}

void DecoderMapper::add_choice_bias(std::int64_t experts) {
  tensors_.add(from(layout_.feed_forward) + "gate.e_score_correction_bias", to("exp_probs_b.bias"),
               {experts});
}

}  // namespace kamerton::hub
