// Gemma 4. The large models may have experts beside each dense block. The small ones give each
// layer an embedding of its own, and their last layers borrow the keys and values of earlier ones.

#include <cmath>
#include <numbers>

#include "models/decoder.h"
#include "models/families.h"

namespace kamerton {
namespace {

std::vector<float> times(std::vector<float> values, float factor) {
  for (float& value : values) {
    value *= factor;
  }
  return values;
}

/// Every layer's input, side by side: a row of a second table, plus a projection of the token's
/// embedding that is normalised layer by layer, over the root of 2.
ActivationId add_layer_inputs(Decoder& decoder, int length) {
  ModelReader& reader = decoder.reader();
  const ActivationId inputs =
      decoder.activation("layer inputs", std::int64_t{length} * reader.layers());
  const int columns = length * reader.layers();
  const std::int64_t tokens = reader.token_table("token_embd.weight", decoder.width()).rows();
  decoder.add(EmbedOp{.table = reader.matrix("per_layer_token_embd.weight", tokens, columns),
                      .scale = std::sqrt(static_cast<float>(length) / 2),
                      .output = inputs});
  const ActivationId projected = decoder.add(
      {.input = Decoder::residual,
       .projections = {reader.projection("per_layer_model_proj", columns, decoder.width())}},
      "projected");
  // The model first divides the projection by the root of its width, which only epsilon notices.
  const RmsNorm norm = decoder.norm("per_layer_proj_norm", length);
  const std::vector<float> stretch = times(norm.weight, 1 / std::numbers::sqrt2_v<float>);
  std::vector<float> weights;
  for (int layer = 0; layer < reader.layers(); ++layer) {
    weights.insert(weights.end(), stretch.begin(), stretch.end());
  }
  decoder.add(
      NormOp{.input = projected,
             .norm = {std::move(weights), norm.epsilon * static_cast<float>(decoder.width())},
             .accumulates = true,
             .output = inputs,
             .stretches = reader.layers()});
  return inputs;
}

void take_layer_input(Decoder& decoder, int layer, ActivationId inputs, int length) {
  const ActivationId gated =
      decoder.add({.input = Decoder::residual,
                   .projections = {decoder.reader().projection(in_block(layer, "inp_gate"), length,
                                                               decoder.width())},
                   .epilogue = Epilogue::activate,
                   .nonlinearity = Nonlinearity::gelu,
                   .factors = Columns{inputs, layer * length}},
                  "gated input");
  decoder.add_normalized(gated, in_block(layer, "proj"), in_block(layer, "post_norm"));
}

/// The dense block's result and the experts' are each normalised, and then so is their sum.
void add_dense_block_and_experts(Decoder& decoder, int layer) {
  ModelReader& reader = decoder.reader();
  const int width = decoder.width();
  const auto name = [&](std::string_view stem) { return in_block(layer, stem); };
  const auto add_norm = [&](ActivationId input, std::string_view stem, ActivationId output) {
    decoder.add(NormOp{.input = input,
                       .norm = decoder.norm(name(stem), width),
                       .accumulates = input != output,
                       .output = output});
  };
  const ActivationId gated = decoder.add_gated(layer);
  const ActivationId sum = decoder.add(
      {.input = gated, .projections = {decoder.contraction(gated, name("ffn_down"))}}, "result");
  const ActivationId routed = decoder.activation("routed", width);
  decoder.add_experts(layer, {.sum_epsilon = 0}, [&](RouteOp& route, ExpertsOp& op) {
    route.norm->weight = times(reader.vector(name("ffn_gate_inp.scale"), width),
                               1 / std::sqrt(static_cast<float>(width)));
    // Converters may fold these into the experts, and a scaled format has taken them already.
    if (const std::string scales = name("ffn_down_exps.scale");
        op.down.scales.empty() && reader.has_tensor(scales)) {
      route.expert_scales = reader.vector(scales, route.router.rows());
    }
    op.norm = decoder.norm(name("pre_ffw_norm_2"), width);
    op.output = routed;
  });
  add_norm(sum, "post_ffw_norm_1", sum);
  add_norm(routed, "post_ffw_norm_2", sum);
  add_norm(sum, "post_ffw_norm", Decoder::residual);
}

}  // namespace

Program build_gemma4(ModelReader& reader) {
  Decoder decoder(
      reader, {.head_norms = true,
               .keys_may_be_values = true,
               .nonlinearity = Nonlinearity::gelu,
               .post_norms = true,
               .embedding_scale = std::sqrt(static_cast<float>(reader.count("embedding_length"))),
               .default_rope_base = 1e6F,
               .default_window_period = 6,
               .default_window_rope_base = 10000});
  const int input_length = reader.count_or_zero("embedding_length_per_layer_input");
  std::vector<ActivationId> inputs;
  const auto add_layer = [&](int layer) {
    decoder.add_attention(layer, [&](AttentionOp& op) {
      op.heads.scale = reader.number("attention.scale", 1);
      op.heads.value_epsilon = reader.number("attention.layer_norm_rms_epsilon");
    });
    if (reader.has_tensor(in_block(layer, "ffn_gate_inp.weight"))) {
      add_dense_block_and_experts(decoder, layer);
    } else {
      decoder.add_feed_forward(layer);
    }
    if (input_length > 0) {
      take_layer_input(decoder, layer, inputs.front(), input_length);
    }
    if (const std::string scale = in_block(layer, "layer_output_scale.weight");
        reader.has_tensor(scale)) {
      decoder.scale_residual(reader.vector(scale, 1).front());
    }
  };
  return decoder.build(add_layer, [&] {
    if (input_length > 0) {
      inputs = {add_layer_inputs(decoder, input_length)};
    }
    return inputs;
  });
}

}  // namespace kamerton
