#include "models/decoder.h"
#include "models/families.h"

namespace kamerton {

/// GLM-4.5 to 4.7: a few dense layers, then experts beside a shared one. Only the largest models
/// have head norms.
Program build_glm4_moe(ModelReader& reader) {
  reader.leave_out_last_blocks(reader.declared_draft_blocks());
  Decoder decoder(reader, {.head_norms = reader.has_tensor("blk.0.attn_q_norm.weight"),
                           .feed_forward_norm = "post_attention_norm"});
  return decoder.build([&](int layer) {
    decoder.add_attention(layer);
    if (layer < reader.count_or_zero("leading_dense_block_count")) {
      decoder.add_feed_forward(layer);
      return;
    }
    decoder.add_experts(layer, {.scores = RouteScores::sigmoid,
                                .choice_bias = reader.vector(in_block(layer, "exp_probs_b.bias"),
                                                             reader.count("expert_count")),
                                .sum_epsilon = 1e-20F});
  });
}

}  // namespace kamerton
