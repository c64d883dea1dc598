#include <cmath>

#include "base/error.h"
#include "models/decoder.h"
#include "models/families.h"

namespace kamerton {
namespace {

bool is_local(const ModelReader& reader, int layer) {
  constexpr std::string_view name = "attention.sliding_window_pattern";
  return reader.is_list(name) ? reader.in_layer(name, layer) != 0
                              : (layer + 1) % reader.count(name, 6) != 0;
}

/// Most files do not record that the 27B model, which has 62 layers, scales its scores differently.
float score_scale(const Decoder& decoder, const AttentionOp& op) {
  const int width = decoder.reader().layers() == 62 ? decoder.width() / op.heads : op.head_width;
  return decoder.reader().number("attention.scale", 1 / std::sqrt(static_cast<float>(width)));
}

}  // namespace

/// Most layers see only a window, and have a RoPE of their own, which is never scaled. Converters
/// add the 1 that this family's norms leave out of their weights.
Program build_gemma3(ModelReader& reader) {
  for (const std::string_view name : {"final_logit_softcapping", "attn_logit_softcapping"}) {
    if (reader.metadata().get<float>(reader.key(name), 0) != 0) {
      throw UnsupportedError("{} sets {}, which Kamerton does not apply; use a plain Gemma 3 model",
                             reader.metadata().source(), reader.key(name));
    }
  }
  Decoder decoder(
      reader, {.head_norms = true,
               .nonlinearity = Nonlinearity::gelu,
               .post_norms = true,
               .embedding_scale = std::sqrt(static_cast<float>(reader.count("embedding_length"))),
               .default_rope_base = 1e6F});
  return decoder.build([&](int layer) {
    decoder.add_attention(layer, [&](AttentionOp& op) {
      op.scale = score_scale(decoder, op);
      if (op.window > 0 && is_local(reader, layer)) {
        op.rope = plain_rope(op.rope, reader.number("rope.freq_base_swa", 10000));
      } else {
        op.window = 0;
      }
    });
    decoder.add_feed_forward(layer);
  });
}

}  // namespace kamerton
