#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "formats/gguf/metadata.h"
#include "formats/json_view.h"

namespace kamerton::hub {

/// How one `model_type` of `transformers` maps onto a GGUF architecture.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  bool adjacent_rope_pairs = false;  ///< In GGUF. `transformers` pairs the halves of a head.
  bool always_qkv_bias = false;
  bool head_norms = false;
};

/// What config.json says about a model's tensors.
struct ModelConfig {
  Family family;
  std::uint32_t layers = 0;
  std::uint32_t width = 0;
  std::uint32_t hidden_width = 0;
  std::uint32_t heads = 0;
  std::uint32_t kv_heads = 0;
  std::uint32_t head_width = 0;
  std::uint32_t tokens = 0;
  bool tied_output = false;
  bool attention_bias = false;
  bool feed_forward_bias = false;
  /// A sliding window that the context length has been cut down to.
  std::optional<std::uint32_t> limiting_window;
  /// For Llama 3's scaling, what each RoPE frequency is divided by. Otherwise empty.
  std::vector<float> rope_divisors;
};

/// Reads config.json and sets the architecture's keys in `metadata`. Throws UnsupportedError for a
/// setting that would change the model's results and that the keys cannot express.
ModelConfig convert_config(const JsonView& json, Metadata& metadata);

/// Sets the `general.sampling` keys from generation_config.json.
void convert_sampling(const JsonView& json, Metadata& metadata);

}  // namespace kamerton::hub
