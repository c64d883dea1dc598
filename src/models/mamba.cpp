// Mamba 1 and 2, and the hybrids that put Mamba 2's mixer beside attention.

#include <utility>

#include "models/attention.h"
#include "models/decoder.h"
#include "models/families.h"

namespace kamerton {
namespace {

float state_norm_epsilon(const Decoder& decoder) {
  return decoder.reader().number("ssm.norm_epsilon", decoder.epsilon());
}

ActivationId project(Decoder& decoder, int layer, std::int64_t rows) {
  LinearOp linear = decoder.begin_mixer(layer);
  linear.projections = {
      decoder.reader().projection(in_block(layer, "ssm_in"), rows, decoder.width())};
  return decoder.add(std::move(linear), "projected");
}

ActivationId convolve(Decoder& decoder, int layer, Columns input, std::int64_t channels) {
  ModelReader& reader = decoder.reader();
  SiluConvOp op{
      .input = input,
      .conv = reader.conv(in_block(layer, "ssm_conv1d.weight"), "ssm.conv_kernel", channels),
      .output = decoder.activation("convolved", channels)};
  if (const std::string bias = in_block(layer, "ssm_conv1d.bias"); reader.has_tensor(bias)) {
    op.bias = reader.vector(bias, channels);
  }
  decoder.add(op);
  return op.output;
}

/// Gives the op its weights and its output, which it returns.
ActivationId scan(Decoder& decoder, int layer, ScanOp op, const std::vector<std::int64_t>& rates) {
  ModelReader& reader = decoder.reader();
  op.decay_rate = reader.decay_rates(in_block(layer, "ssm_a"), rates);
  op.time_bias = reader.vector(in_block(layer, "ssm_dt.bias"), op.heads);
  op.skip = reader.vector(in_block(layer, "ssm_d"), op.heads);
  op.output = decoder.activation("attended", std::int64_t{op.heads} * op.head_width);
  decoder.add(op);
  return op.output;
}

/// Its steps and selections are projections of the convolved values, the steps through a low rank.
/// Falcon Mamba normalises all three, with no weights.
void add_mamba1(Decoder& decoder, int layer) {
  ModelReader& reader = decoder.reader();
  const int inner = reader.count("ssm.inner_size");
  const int state = reader.count("ssm.state_size");
  const int rank = reader.count("ssm.time_step_rank");
  const ActivationId projected = project(decoder, layer, 2 * inner);
  const ActivationId values = convolve(decoder, layer, {projected, 0}, inner);
  Projection both = reader.projection(in_block(layer, "ssm_x"), rank + 2 * state, inner);
  both.weights.name = "a part of " + both.weights.name;  // No adapter fits such a part.
  const ActivationId selections =
      decoder.add({.input = values, .projections = {rows_of(both, rank, 2 * state)}}, "selections");
  LinearOp steps{
      .input = decoder.add({.input = values, .projections = {rows_of(both, 0, rank)}}, "low rank"),
      .projections = {{reader.matrix(in_block(layer, "ssm_dt.weight"), inner, rank)}}};
  if (reader.flag("ssm.dt_b_c_rms", false)) {
    const float epsilon = state_norm_epsilon(decoder);
    steps.norm = {std::vector(rank, 1.0F), epsilon};
    decoder.add(NormOp{.input = selections,
                       .norm = {std::vector(2 * state, 1.0F), epsilon},
                       .output = selections,
                       .stretches = 2});
  }
  const ScanOp op{.values = {values, 0},
                  .gates = {projected, inner},
                  .steps = {decoder.add(std::move(steps), "steps"), 0},
                  .selections = {selections, 0},
                  .heads = inner,
                  .head_width = 1,
                  .groups = 1,
                  .state_width = state};
  decoder.finish_mixer(layer, scan(decoder, layer, op, {state, inner}), "ssm_out");
}

/// One projection gives the gates, then the values and selections to convolve, then the steps.
void add_mamba2(Decoder& decoder, int layer) {
  ModelReader& reader = decoder.reader();
  const int inner = reader.count("ssm.inner_size");
  ScanOp op{.heads = reader.count("ssm.time_step_rank"),
            .groups = reader.count("ssm.group_count"),
            .state_width = reader.count("ssm.state_size")};
  reader.require(op.heads % op.groups == 0 && inner % op.heads == 0, "ssm.time_step_rank",
                 "a multiple of ssm.group_count that divides ssm.inner_size");
  op.head_width = inner / op.heads;
  const std::int64_t channels = inner + std::int64_t{2} * op.groups * op.state_width;
  const ActivationId projected = project(decoder, layer, inner + channels + op.heads);
  const ActivationId convolved = convolve(decoder, layer, {projected, inner}, channels);
  op.values = {convolved, 0};
  op.gates = {projected, 0};
  op.steps = {projected, static_cast<int>(inner + channels)};
  op.selections = {convolved, inner};
  const ActivationId mixed = scan(decoder, layer, op, {op.heads});
  RmsNorm norm{reader.floats(in_block(layer, "ssm_norm.weight"), op.groups, inner / op.groups),
               state_norm_epsilon(decoder)};
  if (op.groups == 1) {
    decoder.finish_mixer(layer, mixed, "ssm_out", std::move(norm));
    return;
  }
  decoder.add(
      NormOp{.input = mixed, .norm = std::move(norm), .output = mixed, .stretches = op.groups});
  decoder.finish_mixer(layer, mixed, "ssm_out");
}

/// Nemotron 3 Super's experts work on a narrower copy of the row. The shared one does not.
void add_latent_experts(Decoder& decoder, int layer, RouteOp route) {
  ModelReader& reader = decoder.reader();
  const int width = reader.count("moe_latent_size");
  route = decoder.read_route(layer, std::move(route));
  const ActivationId hidden = decoder.add_shared_hidden(layer);
  ExpertsOp op = decoder.read_experts(layer, width);
  op.residual = decoder.add({.input = route.input,
                             .norm = route.norm,
                             .projections = {reader.projection(in_block(layer, "ffn_latent_down"),
                                                               width, decoder.width())}},
                            "latent");
  op.route = route.output;
  const ActivationId routed = op.output.emplace(decoder.activation("routed", width));
  decoder.add(std::move(route));
  decoder.add(std::move(op));
  decoder.add_to_residual(routed, in_block(layer, "ffn_latent_up"));
  decoder.add_to_residual(hidden, in_block(layer, "ffn_down_shexp"));
}

void add_nemotron_feed_forward(Decoder& decoder, int layer) {
  ModelReader& reader = decoder.reader();
  if (!reader.has_tensor(in_block(layer, "ffn_gate_inp.weight"))) {
    decoder.add_feed_forward(layer);
    return;
  }
  RouteOp route = read_deepseek_route(reader, layer, RouteScores::sigmoid);
  if (reader.count_or_zero("moe_latent_size") > 0) {
    add_latent_experts(decoder, layer, std::move(route));
  } else {
    decoder.add_experts(layer, std::move(route));
  }
}

}  // namespace

Program build_mamba(ModelReader& reader) {
  Decoder decoder(reader, {});
  return decoder.build([&](int layer) { add_mamba1(decoder, layer); });
}

Program build_mamba2(ModelReader& reader) {
  Decoder decoder(reader, {});
  return decoder.build([&](int layer) { add_mamba2(decoder, layer); });
}

/// Each layer is one block: a mixer, attention without positions, or a feed-forward block. The
/// MTP head is the last two together. Its final norm is an RMS norm, as in vLLM, whereas llama.cpp
/// subtracts the mean there.
Program build_nemotron_h(ModelReader& reader) {
  reader.leave_out_last_blocks(reader.declared_draft_blocks());
  Decoder decoder(reader, {.rotates = false,
                           .nonlinearity = Nonlinearity::squared_relu,
                           .gated_feed_forward = false,
                           .feed_forward_norm = "attn_norm",
                           .head_feed_forward_norm = "post_attention_norm"});
  return decoder.build([&](int layer) {
    if (layer == reader.layers()) {
      decoder.add_attention(layer);
      add_nemotron_feed_forward(decoder, layer);
    } else if (reader.in_layer("feed_forward_length", layer) > 0) {
      decoder.keep_outputs_if_last(layer);
      add_nemotron_feed_forward(decoder, layer);
    } else if (kv_heads_in(reader, layer) > 0) {
      decoder.add_attention(layer);
    } else {
      add_mamba2(decoder, layer);
    }
  });
}

/// Granite 3 and 4, with or without mixers. Its files use `rope.scaling.finetuned` to say whether
/// it has RoPE at all.
Program build_granite(ModelReader& reader) {
  const auto scale = [&](std::string_view name) {
    return reader.number_or_zero(name) != 0 ? reader.number(name) : 1;
  };
  Decoder decoder(reader, {.rotates = reader.flag("rope.scaling.finetuned", true),
                           .rope_pairing = RopePairing::adjacent,
                           .embedding_scale = scale("embedding_scale"),
                           .block_scale = scale("residual_scale"),
                           .logit_scale = 1 / scale("logit_scale")});
  return decoder.build([&](int layer) {
    if (kv_heads_in(reader, layer) > 0) {
      decoder.add_attention(layer);
    } else {
      add_mamba2(decoder, layer);
    }
    if (reader.count_or_zero("expert_count") > 0) {
      decoder.add_experts(layer, {.sum_epsilon = 0});
    } else {
      decoder.add_feed_forward(layer);
    }
  });
}

}  // namespace kamerton
