// LFM2 to LFM3: short gated convolutions, with attention in the layers that have KV heads.

#include "models/attention.h"
#include "models/decoder.h"
#include "models/families.h"

namespace kamerton {
namespace {

void add_short_conv(Decoder& decoder, int layer) {
  ModelReader& reader = decoder.reader();
  const int width = decoder.width();
  const ShortConvOp op{
      .input = decoder.add({.input = Decoder::residual,
                            .norm = decoder.norm(in_block(layer, "attn_norm"), width),
                            .projections = {reader.projection(in_block(layer, "shortconv.in_proj"),
                                                              std::int64_t{3} * width, width)}},
                           "projected"),
      .conv = reader.conv(in_block(layer, "shortconv.conv.weight"), "shortconv.l_cache", width),
      .output = decoder.activation("attended", width),
      .centered = !reader.flag("attention.causal", true)};
  reader.require(!op.centered || (reader.pooling() && op.conv.taps % 2 == 1), "attention.causal",
                 "true unless the model has a pooling type and an odd shortconv.l_cache");
  decoder.add(op);
  decoder.finish_mixer(layer, op.output, "shortconv.out_proj");
}

RouteOp read_route(ModelReader& reader, int layer) {
  const int function = reader.count("expert_gating_func");
  reader.require(function <= 2, "expert_gating_func", "1 (softmax) or 2 (sigmoid)");
  return {.scores = function == 1 ? RouteScores::softmax : RouteScores::sigmoid,
          .choice_bias =
              reader.vector(in_block(layer, "exp_probs_b.bias"), reader.count("expert_count")),
          .sum_epsilon = 1e-6F};
}

constexpr DecoderStyle lfm2_style{.head_norms = true, .output_norm = "token_embd_norm"};

Program build(ModelReader& reader, const DecoderStyle& style, int dense_layers) {
  Decoder decoder(reader, style);
  return decoder.build([&](int layer) {
    if (kv_heads_in(reader, layer) == 0) {
      add_short_conv(decoder, layer);
    } else {
      decoder.add_attention(layer);
    }
    if (layer < dense_layers) {
      decoder.add_feed_forward(layer);
    } else {
      decoder.add_experts(layer, read_route(reader, layer));
    }
  });
}

}  // namespace

Program build_lfm2(ModelReader& reader) {
  return build(reader, lfm2_style, reader.layers());
}

Program build_lfm2_moe(ModelReader& reader) {
  return build(reader, lfm2_style, reader.count_or_zero("leading_dense_block_count"));
}

Program build_lfm3(ModelReader& reader) {
  // In a model that looks both ways, the windows and convolutions would still be causal.
  reader.require_supported(reader.flag("attention.causal", true), "attention.causal");
  return build(reader,
               {.head_norms = true,
                .head_gates = reader.has_tensor_ending(".attn_gate.weight"),
                .post_norms = reader.has_tensor("blk.0.post_ffw_norm.weight"),
                .default_rope_base = 1e6F,
                .default_window_rope_base = 10000},
               reader.layers());
}

}  // namespace kamerton
