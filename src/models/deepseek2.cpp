#include "models/families.h"
#include "models/latent_attention.h"

namespace kamerton {

/// DeepSeek V2 to V3.1, and GLM-4.7-Flash: latent attention, with a few dense layers and then
/// experts beside a shared one.
Program build_deepseek2(ModelReader& reader) {
  reader.leave_out_last_blocks(reader.declared_draft_blocks());
  Decoder decoder(reader, {});
  return decoder.build([&](int layer) {
    add_latent_attention(decoder, layer);
    if (layer < reader.count_or_zero("leading_dense_block_count")) {
      decoder.add_feed_forward(layer);
      return;
    }
    // V2 takes a softmax. In some files, only the bias shows that a later model takes sigmoids.
    const int usual = reader.has_tensor(in_block(layer, "exp_probs_b.bias")) ? 2 : 1;
    const bool sigmoid = reader.count("expert_gating_func", usual) == 2;
    decoder.add_experts(
        layer,
        read_deepseek_route(reader, layer, sigmoid ? RouteScores::sigmoid : RouteScores::softmax));
  });
}

}  // namespace kamerton
