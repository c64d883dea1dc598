#include "models/decoder.h"
#include "models/families.h"

namespace kamerton {

/// Phi-3 to Phi-4, whose `ffn_up` holds the gate too.
Program build_phi3(ModelReader& reader) {
  Decoder decoder(reader, {.gate_and_up = "ffn_up"});
  return decoder.build([&](int layer) {
    decoder.add_attention(layer, [&](AttentionOp& op) {
      // The long models state a window that no context can fill.
      if (op.window() >= reader.count("context_length")) {
        op.mask = CausalMask{};
      }
    });
    decoder.add_feed_forward(layer);
  });
}

}  // namespace kamerton
