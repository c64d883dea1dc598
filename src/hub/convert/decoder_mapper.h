#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>

#include "hub/convert/model_config.h"
#include "hub/convert/tensor_mapper.h"

namespace kamerton::hub {

/// How a family's checkpoint departs from Llama's.
struct DecoderLayout {
  bool rotates = true;
  bool adjacent_rope_pairs = false;  ///< In GGUF. `transformers` pairs the halves of a head.
  bool always_qkv_bias = false;
  bool head_norms = false;
  bool gated_attention = false;
  RopeLayout rope;
  /// Norms multiply by 1 + weight, which GGUF stores as their weight.
  bool offset_norms = false;
  std::string_view activation = "silu";
  std::string_view token_table = "embed_tokens";
  std::string_view attention = "self_attn.";
  std::string_view attention_output = "o_proj";
  std::string_view head_norm = "norm";
  std::string_view feed_forward = "mlp.";
  /// The first is empty where there is no gate.
  std::array<std::string_view, 3> gate_up_down{"gate_proj", "up_proj", "down_proj"};
  std::string_view final_norm = "norm";          ///< Empty for none.
  std::string_view output_norm = "output_norm";  ///< In GGUF.
};

/// Maps the blocks of a pre-norm transformer, one layer at a time.
class DecoderMapper {
 public:
  /// Sets the keys for norms and RoPE.
  DecoderMapper(ModelConfig& config, TensorMapper& tensors, const DecoderLayout& layout);

  /// Maps the token table, each layer by way of `add_layer`, and the output.
  void run(const std::function<void(std::uint32_t)>& add_layer);
  /// The same without the token table and the output matrix.
  void add_layers(const std::function<void(std::uint32_t)>& add_layer);

  /// Where a checkpoint keeps its head for multi-token prediction.
  enum class HeadPlace {
    apart,       ///< As layer 0 under "mtp.".
    last_layer,  ///< As the layer after the text model's last.
  };
  /// After `run`, maps such a head as one more block, which is the current layer for `add_tensors`.
  /// Returns whether there is a whole one. Its tensors decide that, since fine-tuning tends to drop
  /// them and keep their count in config.json.
  bool add_mtp_head(HeadPlace place, const std::function<void()>& add_tensors);
  /// Within `add_tensors`, moves on to the checkpoint's next layer, and stays in the same block.
  void next_layer_of_head() { --first_layer_; }

  /// Names in the current layer, in the checkpoint and in GGUF.
  [[nodiscard]] std::string from(std::string_view name) const;
  [[nodiscard]] std::string to(std::string_view name) const;

  void add_norm(std::string_view source, std::string_view target);
  /// By whole names, less their ".weight".
  void add_norm(const std::string& source, const std::string& target, std::int64_t length);
  /// Leaves out the matrices from `count` on, of queries, keys and values.
  void add_attention(int count = 3);
  /// `source` leads the matrices' names, and `suffix` follows them in GGUF.
  void add_feed_forward(std::int64_t hidden, std::string_view source = "",
                        std::string_view suffix = "");
  /// With the router and the keys. Unless `row_width` is 0, it replaces the model's width.
  void add_experts(std::uint32_t row_width = 0);
  /// The router's bias for choosing among so many experts.
  void add_choice_bias(std::int64_t experts);
  /// Only the keys. Returns the shape of the stack of gates.
  Shape set_expert_keys();

 private:
  ModelConfig& config_;
  TensorMapper& tensors_;
  DecoderLayout layout_;
  RopeDivisors rope_divisors_;
  std::uint32_t layer_ = 0;
  std::uint32_t first_layer_ = 0;  ///< The one that the checkpoint numbers 0.
};

}  // namespace kamerton::hub
