#pragma once

#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "formats/tensor.h"

/// The op set. Ops are few and coarse, because speed comes from fusion. backends/reference defines
/// what each one means.
namespace kamerton {

/// An index into Program::activations. An activation holds one row of floats per batch row.
using ActivationId = int;

/// x / sqrt(mean(x^2) + epsilon) * weight.
struct RmsNorm {
  std::vector<float> weight;
  float epsilon = 0;
};

/// output = table[token] * scale.
struct EmbedOp {
  static constexpr std::string_view name = "Embed";

  Tensor table;  ///< [vocabulary, width]
  float scale = 1;
  ActivationId output = 0;
};

/// weights * x + bias.
struct Projection {
  Tensor weights;           ///< [output width, input width]
  std::vector<float> bias;  ///< Empty, or one per row.
};

enum class Epilogue {
  store,  ///< output = the projections, side by side.
  gate,   ///< output = nonlinearity(first projection) * second projection.
  add,    ///< output += the only projection.
};

enum class Nonlinearity {
  silu,
  gelu,  ///< The tanh form.
};

/// Up to `max_projections` matrices, each in its own format, applied to one optionally normalised
/// input. The input and the output are different activations.
struct LinearOp {
  static constexpr std::string_view name = "Linear";
  static constexpr int max_projections = 3;

  ActivationId input = 0;
  std::optional<RmsNorm> norm;
  std::vector<Projection> projections;
  Epilogue epilogue = Epilogue::store;
  Nonlinearity nonlinearity = Nonlinearity::silu;
  ActivationId output = 0;
};

enum class RopePairing {
  adjacent,  ///< Pair i is elements 2i and 2i + 1.
  halves,    ///< Pair i is elements i and i + frequencies.size().
};

/// Rotates pair i of each head by position * frequencies[i], and multiplies it by `magnitude`.
/// Elements beyond the pairs pass unchanged. Every kind of RoPE scaling reduces to these numbers.
struct Rope {
  RopePairing pairing = RopePairing::adjacent;
  std::vector<float> frequencies;
  float magnitude = 1;
};

/// Normalises each query and key head, applies RoPE, writes keys and values to this op's own paged
/// cache, and attends causally over the cache. Query head h uses KV head h / (heads / kv_heads).
/// A token sees its own key and value as the cache rounds them.
struct AttentionOp {
  static constexpr std::string_view name = "Attention";

  ActivationId input = 0;  ///< Queries, keys and values side by side. The op may overwrite it.
  int heads = 0;
  int kv_heads = 0;
  int head_width = 0;
  std::optional<RmsNorm> query_norm;  ///< [head_width]
  std::optional<RmsNorm> key_norm;    ///< [head_width]
  Rope rope;
  float scale = 1;          ///< Multiplies the scores before the softmax.
  ActivationId output = 0;  ///< [heads * head_width]
};

/// Drops the rows that need no output: row i of each listed activation becomes its row
/// Batch::outputs[i].row, and every later op runs on those rows alone. A program has at most one,
/// after its last op with state.
struct KeepOutputsOp {
  static constexpr std::string_view name = "KeepOutputs";

  std::vector<ActivationId> activations;
};

/// Applies each output's Selection to its logits, in place, and yields its Prediction. It is a
/// program's last op, and follows KeepOutputs.
struct SelectOp {
  static constexpr std::string_view name = "Select";

  ActivationId logits = 0;
};

using Op = std::variant<EmbedOp, LinearOp, AttentionOp, KeepOutputsOp, SelectOp>;

}  // namespace kamerton
