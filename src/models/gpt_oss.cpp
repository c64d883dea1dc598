// gpt-oss: attention with sinks and a short window in every other layer, and clamped experts.

#include "models/decoder.h"
#include "models/families.h"

namespace kamerton {

Program build_gpt_oss(ModelReader& reader) {
  // Its windows share the other layers' scaled RoPE.
  reader.require_supported(reader.number_or_zero("rope.freq_base_swa") == 0, "rope.freq_base_swa");
  Decoder decoder(reader, {.default_rope_base = 150000,
                           .default_window_period = 2,
                           .yarn_edges = YarnEdges::exact,
                           .feed_forward_norm = "post_attention_norm"});
  return decoder.build([&](int layer) {
    const auto name = [&](std::string_view stem) { return in_block(layer, stem); };
    const auto biases = [&](std::string_view stem, const Tensor& stack) {
      return reader.floats(name(stem), stack.shape[2], stack.shape[1]);
    };
    decoder.add_attention(layer, [&](AttentionOp& op) {
      op.heads.sinks = reader.vector(name("attn_sinks.weight"), op.heads.queries);
    });
    // A softmax over the chosen experts' logits is the whole softmax, normalised over them.
    decoder.add_experts(layer, {.sum_epsilon = 0}, [&](RouteOp& route, ExpertsOp& op) {
      route.bias = reader.vector(name("ffn_gate_inp.bias"), route.router.rows());
      op.gate_bias = biases("ffn_gate_exps.bias", op.gate);
      op.up_bias = biases("ffn_up_exps.bias", op.up);
      op.down_bias = biases("ffn_down_exps.bias", op.down);
      op.clamped = ClampedSwiglu{.limit = 7, .slope = 1.702F};
    });
  });
}

}  // namespace kamerton
