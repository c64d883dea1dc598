#include "models/decoder.h"
#include "models/families.h"

namespace kamerton {

/// Qwen2 and Qwen2.5.
Program build_qwen2(ModelReader& reader) {
  return build_decoder(reader, {.attention_bias = true});
}

Program build_qwen3(ModelReader& reader) {
  return build_decoder(reader, {.head_norms = true});
}

}  // namespace kamerton
