#include "models/decoder.h"
#include "models/families.h"
#include "models/heads.h"

namespace kamerton {

/// Qwen2 and Qwen2.5, whose query, key and value biases are required.
Program build_qwen2(ModelReader& reader) {
  Decoder decoder(reader, {});
  return decoder.build([&](int layer) {
    decoder.add_attention(layer);
    const bool merged = reader.has_tensor(in_block(layer, "attn_qkv.weight"));
    for (const std::string_view bias : {"attn_q.bias", "attn_k.bias", "attn_v.bias"}) {
      reader.require_tensor(in_block(layer, merged ? "attn_qkv.bias" : bias));
    }
    decoder.add_feed_forward(layer);
  });
}

Program build_qwen3(ModelReader& reader) {
  return Decoder(reader, {.head_norms = true}).build_dense();
}

void read_qwen3_head(ModelReader& reader, Model& model) {
  model.pooling = Pooling::last;
  model.reranker = read_reranker(reader);
  reader.require_supported(model.reranker->is_probability, "classifier.output_labels");
}

Program build_qwen3_moe(ModelReader& reader) {
  Decoder decoder(reader, {.head_norms = true});
  return decoder.build([&](int layer) {
    decoder.add_attention(layer);
    decoder.add_experts(layer, {.sum_epsilon = 0});
  });
}

Program build_qwen3_vl(ModelReader& reader) {
  return with_interleaved_axes(reader, build_qwen3(reader));
}

Program build_qwen3_vl_moe(ModelReader& reader) {
  return with_interleaved_axes(reader, build_qwen3_moe(reader));
}

}  // namespace kamerton
