#include "models/decoder.h"
#include "models/families.h"

namespace kamerton {
namespace {

/// Converters reorder the query and key rows of these families so that RoPE pairs neighbours.
Program build_with_growth(ModelReader& reader, QueryGrowth growth) {
  Decoder decoder(reader, {.rope_pairing = RopePairing::adjacent});
  return decoder.build([&](int layer) {
    decoder.add_attention(layer, [&](AttentionOp& op) { op.heads.growth = growth; });
    if (reader.count_or_zero("expert_count") == 0) {
      decoder.add_feed_forward(layer);
    } else {
      decoder.add_experts(layer, {.sum_epsilon = 0});
    }
  });
}

}  // namespace

/// Llama 2 and 3, Mistral, Mixtral and SmolLM2.
Program build_llama(ModelReader& reader) {
  return build_with_growth(reader, {});
}

/// Ministral 3 and Devstral 2, whose queries grow with each original context that has passed.
Program build_mistral3(ModelReader& reader) {
  const float rate = reader.number_or_zero("attention.temperature_scale");
  return build_with_growth(
      reader, {rate, rate != 0 ? reader.count("rope.scaling.original_context_length") : 1});
}

}  // namespace kamerton
