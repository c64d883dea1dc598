#include "models/decoder.h"

#include <utility>

#include "base/error.h"
#include "models/attention.h"
#include "models/heads.h"
#include "models/keys.h"

namespace kamerton {
namespace {

/// With a softmax, a group is as good as its best expert; with sigmoids, as its best two.
RouteGroups read_groups(const ModelReader& reader, const RouteOp& route) {
  const int count = reader.count_or_zero("expert_group_count");
  if (count <= 1) {
    return {};
  }
  const RouteGroups groups{count, reader.count("expert_group_used_count"),
                           route.scores == RouteScores::softmax ? 1 : 2};
  const std::int64_t size = route.router.rows() / count;
  reader.require(
      route.router.rows() % count == 0 && size >= groups.summed, "expert_group_count",
      fmt::format("a divisor of the expert count that leaves {} in a group", groups.summed));
  reader.require(groups.used <= count && groups.used * size >= route.used,
                 "expert_group_used_count",
                 "at most the group count, and enough to hold the experts that a token uses");
  return groups.used < count ? groups : RouteGroups();
}

}  // namespace

Decoder::Decoder(ModelReader& reader, const DecoderStyle& style)
    : ProgramBuilder(reader),
      style_(style),
      layers_(reader.layers()),
      embeds_(style.bidirectional || reader.ranks() || reader.pooling().has_value()),
      drafts_(reader.has_draft_head() && !embeds_) {
  check_activation(reader, style.nonlinearity);
  // Ollama keeps a model's vision tower and projector in the same file.
  reader.leave_out("v.");
  reader.leave_out("mm.");
}

Program Decoder::build(const std::function<void(int)>& add_layer,
                       const std::function<std::vector<ActivationId>()>& add_inputs,
                       const std::function<void()>& add_outputs) {
  const Tensor table = reader().token_table("token_embd.weight", width());
  add(EmbedOp{
      .table = table, .scale = style_.embedding_scale / style_.block_scale, .output = residual});
  if (add_inputs) {
    layer_inputs_ = add_inputs();
  }
  add_layers(layers_, add_layer);
  if (add_outputs && !drafts_) {
    add_outputs();
  }
  std::optional<RmsNorm> output_norm = residual_norm(std::string(style_.output_norm));
  if (embeds_) {
    reader().leave_out("output.");
    if (output_norm) {
      add(NormOp{.input = residual, .norm = std::move(*output_norm), .output = residual});
    }
    return finish_embedding(*this, residual);
  }
  if (output_norm) {
    for (float& weight : output_norm->weight) {
      weight *= style_.logit_scale;
    }
  }
  const bool tied = !reader().has_tensor("output.weight");
  const LinearOp output{
      .input = residual,
      .norm = std::move(output_norm),
      .projections = {tied ? Projection{table}
                           : reader().projection("output", table.rows(), width())}};
  if (drafts_) {
    return finish_with_head(table, output, add_layer, add_outputs);
  }
  return finish_with_logits(add(output, "logits"),
                            reader().number_or_zero("final_logit_softcapping"));
}

Program Decoder::build_dense() {
  return build([&](int layer) {
    add_attention(layer);
    add_feed_forward(layer);
  });
}

RmsNorm Decoder::norm(const std::string& stem, int length) {
  return {reader().vector(stem + ".weight", length), epsilon()};
}

float Decoder::epsilon() const {
  // Some of Nemotron's files have only the second.
  constexpr std::string_view usual = "attention.layer_norm_rms_epsilon";
  constexpr std::string_view other = "attention.layer_norm_epsilon";
  const auto has = [&](std::string_view name) {
    return reader().metadata().contains(reader().key(name));
  };
  return reader().number(!has(usual) && has(other) ? other : usual);
}

std::optional<RmsNorm> Decoder::residual_norm(const std::string& stem) {
  if (style_.bare_blocks) {
    return std::nullopt;
  }
  RmsNorm result = norm(stem, width());
  result.epsilon /= style_.block_scale * style_.block_scale;
  return result;
}

std::optional<RmsNorm> Decoder::feed_forward_norm(int layer) {
  return residual_norm(
      in_block(layer, layer < layers_ ? style_.feed_forward_norm : style_.head_feed_forward_norm));
}

AttentionOp Decoder::begin_attention(int layer) {
  AttentionOp op = project_attention(*this, layer, begin_mixer(layer),
                                     {.gated = style_.gated_attention,
                                      .head_gates = style_.head_gates,
                                      .windowed = has_window(layer),
                                      .keys_may_be_values = style_.keys_may_be_values,
                                      .cache = cache_of(layer)});
  // Read only now that real matrices vouch for the head width, which sizes the frequencies.
  if (style_.rotates) {
    op.heads.rope = read_layer_rope(layer, op.heads.width);
  }
  if (has_window(layer)) {
    op.mask = CausalMask{.window = read_window(reader())};
  }
  if (style_.bidirectional) {
    op.mask = op.window() > 0 ? read_two_sided_window(reader()) : BidirectionalMask{};
  } else if (!reader().flag("attention.causal", true)) {
    reader().require_supported(op.window() == 0, "attention.causal");
    op.mask = BidirectionalMask{};
  }
  if (op.bidirectional() && !embeds_) {
    throw UnsupportedError(
        "{}: {} is false, so it makes embeddings, but it has no pooling type; give it to "
        "`kamerton serve` with --pooling",
        reader().metadata().source(), reader().key("attention.causal"));
  }
  if (style_.head_norms) {
    op.heads.query_norm = norm(in_block(layer, "attn_q_norm"), op.heads.width);
  }
  if (style_.head_norms && op.stores_keys()) {
    op.heads.key_norm = norm(in_block(layer, "attn_k_norm"), op.heads.width);
  }
  return op;
}

Rope Decoder::read_layer_rope(int layer, int head_width) {
  const float window_base =
      has_window(layer) ? reader().number("rope.freq_base_swa", style_.default_window_rope_base)
                        : 0;
  if (window_base != 0) {
    return read_window_rope(reader(), head_width, style_.rope_pairing, window_base);
  }
  Rope rope = read_rope(reader(), head_width, style_.rope_pairing, style_.default_rope_base,
                        style_.yarn_edges);
  const int width = 2 * static_cast<int>(rope.frequencies.size());
  reader().require_supported(
      !has_window(layer) || reader().count("rope.dimension_count_swa", width) == width,
      "rope.dimension_count_swa");
  return rope;
}

/// The last layers may have no keys, and borrow those of the last layer of their kind that has.
/// Drafters number their caches from 0 up, so these count down.
CacheChoice Decoder::cache_of(int layer) const {
  if (layer == layers_) {
    return {.shared = 0};  // The draft head's, which the model's own pass fills too.
  }
  constexpr std::string_view name = "attention.shared_kv_layers";
  const int own = layers_ - reader().count_or_zero(name);
  if (own == layers_) {
    return {};
  }
  int lender = own - 1;
  while (lender >= 0 && has_window(lender) != has_window(layer)) {
    --lender;
  }
  reader().require(lender >= 0, name, "few enough to leave a layer of each kind its own keys");
  return layer < lender ? CacheChoice()
                        : CacheChoice{.shared = -1 - lender, .borrowed = layer > lender};
}

void Decoder::add_attention(int layer, const std::function<void(AttentionOp&)>& adjust) {
  AttentionOp op = begin_attention(layer);
  if (adjust) {
    adjust(op);
  }
  add(op);
  finish_mixer(layer, op.output, "attn_output");
}

bool Decoder::has_window(int layer) const {
  constexpr std::string_view name = "attention.sliding_window_pattern";
  if (read_window(reader()) == 0) {
    return false;
  }
  if (reader().is_list(name)) {
    return reader().in_layer(name, layer) != 0;
  }
  const int period = reader().count(name, style_.default_window_period);
  return period == 0 || (layer + 1) % period != 0;
}

LinearOp Decoder::begin_mixer(int layer) {
  return {.input = residual, .norm = residual_norm(in_block(layer, "attn_norm"))};
}

void Decoder::finish_mixer(int layer, ActivationId mixed, std::string_view stem,
                           std::optional<RmsNorm> mixed_norm) {
  keep_outputs_if_last(layer, {mixed});
  finish_block(mixed, in_block(layer, stem), in_block(layer, "post_attention_norm"),
               std::move(mixed_norm));
}

void Decoder::keep_outputs_if_last(int layer, std::vector<ActivationId> live) {
  if (layer + 1 == layers_ && !embeds_ && !drafts_) {
    live.insert(live.begin(), residual);
    live.insert(live.end(), layer_inputs_.begin(), layer_inputs_.end());
    add(KeepOutputsOp{.activations = std::move(live)});
  }
}

void Decoder::add_feed_forward(int layer) {
  finish_block(add_gated(layer), in_block(layer, "ffn_down"), in_block(layer, "post_ffw_norm"));
}

ActivationId Decoder::add_gated(int layer) {
  return add_gated(layer, "", reader().count_in("feed_forward_length", layer));
}

void Decoder::add_experts(int layer, RouteOp route,
                          const std::function<void(RouteOp&, ExpertsOp&)>& adjust) {
  route = read_route(layer, std::move(route));
  ExpertsOp op = read_experts(layer, width());
  op.residual = residual;
  op.norm = route.norm;
  op.route = route.output;
  if (style_.bare_blocks) {
    op.output = block_result();
  }
  if (const std::string down = in_block(layer, "ffn_down_shexp");
      reader().count_or_zero("expert_shared_count") > 0 || !route.shared_gate.empty() ||
      reader().has_tensor(down + ".weight")) {
    const ActivationId hidden = add_shared_hidden(layer);
    op.shared = add({.input = hidden, .projections = {contraction(hidden, down)}}, "shared");
  }
  if (adjust) {
    adjust(route, op);
  }
  add(std::move(route));
  add(std::move(op));
}

RouteOp Decoder::read_route(int layer, RouteOp route) {
  ModelReader& file = reader();
  const int experts = file.count("expert_count");
  route.input = residual;
  route.norm = feed_forward_norm(layer);
  route.router = file.float_matrix(in_block(layer, "ffn_gate_inp.weight"), experts, width());
  route.used = file.count_in("expert_used_count", layer);
  file.require(route.used <= experts, "expert_used_count", "at most the expert count");
  route.groups = read_groups(file, route);
  route.output = activation("route", 2 * route.used + 1);
  const int function = file.count_or_zero("expert_gating_func");
  file.require_supported(
      function == 0 || function == (route.scores == RouteScores::softmax ? 1 : 2),
      "expert_gating_func");
  if (!file.flag("expert_weights_norm", file.flag("norm_top_k_prob", true))) {
    route.sum_epsilon.reset();
  }
  if (const float scale = file.number_or_zero("expert_weights_scale"); scale != 0) {
    route.scale = scale;
  }
  return route;
}

int Decoder::expert_width(int layer) const {
  constexpr std::string_view own = "expert_feed_forward_length";
  const bool has_own = reader().is_list(own) || reader().count_or_zero(own) > 0;
  return reader().count_in(has_own ? own : "feed_forward_length", layer);
}

ExpertsOp Decoder::read_experts(int layer, int row_width) {
  ModelReader& file = reader();
  const auto name = [&](std::string_view stem) { return in_block(layer, stem); };
  const int experts = file.count("expert_count");
  const int hidden = expert_width(layer);
  ExpertsOp op{.nonlinearity = style_.nonlinearity};
  if (style_.gated_feed_forward) {
    const auto [gate, up] = file.stacks(name("ffn_gate_up_exps"), name("ffn_gate_exps"),
                                        name("ffn_up_exps"), {row_width, hidden, experts});
    op.gate = gate;
    op.up = up;
  } else {
    op.up = file.tensor(name("ffn_up_exps.weight"), {row_width, hidden, experts});
  }
  op.down = file.tensor(name("ffn_down_exps.weight"), {hidden, row_width, experts});
  return op;
}

ActivationId Decoder::add_shared_hidden(int layer) {
  constexpr std::string_view own = "expert_shared_feed_forward_length";
  const std::int64_t count = reader().count_or_zero("expert_shared_count");
  const bool has_own = reader().count_or_zero(own) > 0 || count == 0;
  return add_gated(layer, "_shexp", has_own ? reader().count(own) : count * expert_width(layer));
}

ActivationId Decoder::add_gated(int layer, std::string_view suffix, std::int64_t hidden) {
  const auto name = [&](std::string_view stem) { return in_block(layer, stem).append(suffix); };
  LinearOp op{.input = residual, .nonlinearity = style_.nonlinearity};
  if (style_.gated_feed_forward) {
    const auto [gate, up] = reader().projections(
        name(style_.gate_and_up), {name("ffn_gate"), hidden}, {name("ffn_up"), hidden}, width());
    op.projections = {gate, up};
    op.epilogue = Epilogue::gate;
  } else {
    op.projections = {reader().projection(name("ffn_up"), hidden, width())};
    op.epilogue = Epilogue::activate;
  }
  op.norm = feed_forward_norm(layer);
  return add(std::move(op), "gated");
}

void Decoder::finish_block(ActivationId input, const std::string& stem,
                           const std::string& post_norm, std::optional<RmsNorm> input_norm) {
  if (style_.post_norms) {
    add_normalized(input, stem, post_norm);
  } else if (style_.bare_blocks) {
    add(LinearOp{.input = input,
                 .norm = std::move(input_norm),
                 .projections = {contraction(input, stem)},
                 .output = block_result()});
  } else {
    add_to_residual(input, stem, std::move(input_norm));
  }
}

void Decoder::add_normalized(ActivationId input, const std::string& stem,
                             const std::string& post_norm) {
  const ActivationId result =
      add({.input = input, .projections = {contraction(input, stem)}}, "result");
  add(NormOp{
      .input = result, .norm = norm(post_norm, width()), .accumulates = true, .output = residual});
}

void Decoder::scale_residual(float factor) {
  auto& op = std::get<NormOp>(program().ops.back());
  op.kept = factor;
  for (float& weight : op.norm.weight) {
    weight *= factor;
  }
}

RouteOp read_deepseek_route(ModelReader& reader, int layer, RouteScores scores) {
  RouteOp route{.scores = scores};
  if (const std::string bias = in_block(layer, "exp_probs_b.bias"); reader.has_tensor(bias)) {
    route.choice_bias = reader.vector(bias, reader.count("expert_count"));
  }
  if (reader.flag("expert_weights_norm", false)) {
    route.sum_epsilon = 1e-20F;
  }
  return route;
}

}  // namespace kamerton
