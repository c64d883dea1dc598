#pragma once

#include <cmath>
#include <cstdint>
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

/// An adapter's change to a matrix: s * factor * up * down, where s is the row's scale for that
/// adapter (Segment::adapter_scales). A row whose s is 0 gets the bits that it would get without
/// the term. Both tensors are F32, F16 or BF16, the same for both, and are never streamed.
struct LowRankTerm {
  int adapter = 0;
  Tensor down;  ///< [rank, input width], or for a table [vocabulary, rank].
  Tensor up;    ///< [output width, rank]
  float factor = 1;

  [[nodiscard]] int rank() const { return static_cast<int>(up.columns()); }
};

/// output = (table + terms)[token] * scale + positions[position] + bias.
struct EmbedOp {
  static constexpr std::string_view name = "Embed";

  Tensor table;  ///< [vocabulary, width]
  float scale = 1;
  std::optional<Tensor> positions;  ///< [context, width]
  std::vector<float> bias;          ///< Empty, or [width].
  ActivationId output = 0;
  bool accumulates = false;  ///< The result is added to the output.
  std::vector<LowRankTerm> terms;
};

/// Widens each row with the last `before` values of the row above it and the first `after` of the
/// row below, so that a Linear can convolve over time. A segment is a whole sequence, with zeros
/// beyond its ends.
struct UnfoldOp {
  static constexpr std::string_view name = "Unfold";

  ActivationId input = 0;
  int before = 0;
  int after = 0;
  ActivationId output = 0;  ///< [before + input width + after]
};

/// (weights + terms) * x + bias.
struct Projection {
  Tensor weights;                  ///< [output width, input width]
  std::vector<float> bias;         ///< Empty, or one per row.
  std::vector<LowRankTerm> terms;  ///< Any number, even of one adapter.
};

enum class Epilogue {
  store,     ///< output = the projections, side by side.
  gate,      ///< output = nonlinearity(first projection) * second projection.
  add,       ///< output += the only projection.
  activate,  ///< output = nonlinearity(the only projection).
};

enum class Nonlinearity {
  silu,
  gelu,  ///< The tanh form.
  gelu_erf,
};

/// Consecutive columns of an activation, as many as their user needs.
struct Columns {
  ActivationId activation = 0;
  int first = 0;
};

/// Up to `max_projections` matrices, each in its own format, applied to one optionally normalised
/// input. The input and the output are different activations.
struct LinearOp {
  static constexpr std::string_view name = "Linear";
  static constexpr int max_projections = 4;

  ActivationId input = 0;
  std::optional<RmsNorm> norm;
  std::vector<Projection> projections;
  Epilogue epilogue = Epilogue::store;
  Nonlinearity nonlinearity = Nonlinearity::silu;
  ActivationId output = 0;
  std::optional<Columns> factors;  ///< They multiply the result of Epilogue::activate.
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

/// Sharpens attention as the context grows, by a factor on the queries that rises in steps.
struct QueryGrowth {
  float rate = 0;
  int period = 1;

  [[nodiscard]] double at(int position) const {
    const int steps = position / period;
    return 1 + rate * std::log1p(steps);
  }
};

/// The heads in an Attention op's input, and what is done to them: each query and key head is
/// normalised and then rotated. Query head h uses KV head h / (queries / kv).
struct Heads {
  int queries = 0;
  int kv = 0;
  int width = 0;
  std::optional<RmsNorm> query_norm;  ///< [width]
  std::optional<RmsNorm> key_norm;    ///< [width]
  Rope rope;
  float scale = 1;  ///< Multiplies the scores before the softmax.
  /// Each query head in the input is followed by as many gates, whose sigmoids multiply its output.
  bool gated = false;
  /// The input ends with one gate for each query head, whose sigmoid multiplies that head's output.
  bool head_gates = false;
  /// If set, each value head is divided by sqrt(the mean of its squares + this).
  std::optional<float> value_epsilon;
  QueryGrowth growth;
  /// Empty, or for each query head one more score in its softmax, whose value is all zeros.
  std::vector<float> sinks;
};

/// Which cache an Attention op uses.
struct CacheChoice {
  /// If set, the ops that have this number use one cache, so a page holds what the last of them
  /// wrote. Otherwise the op has its own.
  std::optional<int> shared;
  /// The op writes nothing, since an earlier one has put the batch's keys and values in the shared
  /// cache. Its input holds none, and its mask is causal.
  bool borrowed = false;
};

/// A token sees itself and those before it.
struct CausalMask {
  int window = 0;  ///< If not 0, it sees only this many.
};

/// A token sees all of its segment, which is then a whole sequence.
struct BidirectionalMask {
  int reach = 0;  ///< If not 0, it sees only this many tokens to either side.
};

/// Cross attention. A token sees its entry in Batch::memories, which another op has written to the
/// shared cache. The input holds the queries alone, and nothing is written.
struct MemoryMask {};

/// A token sees those before it, and all of its segment, which is then a *block*. Ops that work on
/// blocks run only in decode batches.
struct BlockMask {
  int window = 0;  ///< As in CausalMask. It hides no later token.
};

using Mask = std::variant<CausalMask, BidirectionalMask, MemoryMask, BlockMask>;

/// Prepares the heads, writes the keys and values to a paged cache, and attends over what the mask
/// shows of that cache. A token sees its own key and value as the cache rounds them.
struct AttentionOp {
  static constexpr std::string_view name = "Attention";

  ActivationId input = 0;  ///< Queries, keys and values side by side. The op may overwrite it.
  Heads heads;
  CacheChoice cache;
  Mask mask;
  ActivationId output = 0;  ///< [heads.queries * heads.width]

  /// With no query heads it has no output, and only writes a cache that another op shares.
  [[nodiscard]] bool stores_only() const { return heads.queries == 0; }
  [[nodiscard]] bool cross() const { return std::holds_alternative<MemoryMask>(mask); }
  [[nodiscard]] bool stores_keys() const { return !cross() && !cache.borrowed; }
  [[nodiscard]] std::int64_t input_width() const {
    const std::int64_t queries = heads.queries;
    const std::int64_t all = queries * (heads.gated ? 2 : 1) + (stores_keys() ? 2 * heads.kv : 0);
    return all * heads.width + (heads.head_gates ? queries : 0);
  }
  [[nodiscard]] bool bidirectional() const {
    return std::holds_alternative<BidirectionalMask>(mask);
  }
  [[nodiscard]] bool sees_block() const { return std::holds_alternative<BlockMask>(mask); }
  /// As in BidirectionalMask, or 0.
  [[nodiscard]] int reach() const {
    return bidirectional() ? std::get<BidirectionalMask>(mask).reach : 0;
  }
  /// The most tokens that one sees up to its own, or 0 for all.
  [[nodiscard]] int lookback() const { return reach() > 0 ? reach() + 1 : window(); }
  /// The same if older ones may leave the cache, and otherwise 0.
  [[nodiscard]] int window() const {
    const auto* causal = std::get_if<CausalMask>(&mask);
    const auto* block = std::get_if<BlockMask>(&mask);
    return causal != nullptr ? causal->window : block != nullptr ? block->window : 0;
  }
};

/// A norm that no Linear can absorb. Unless it accumulates, the input may be the output.
struct NormOp {
  static constexpr std::string_view name = "Norm";

  ActivationId input = 0;
  RmsNorm norm;
  bool centered = false;     ///< The row's mean is subtracted first, which makes it a layer norm.
  std::vector<float> bias;   ///< Empty, or as long as the norm and added last.
  bool accumulates = false;  ///< The result is added to the output,
  float kept = 1;            ///< once that has been multiplied by this.
  ActivationId output = 0;
  int stretches = 1;  ///< A row is this many inputs of the norm's length, each taken by itself.

  [[nodiscard]] int length() const { return static_cast<int>(norm.weight.size()); }
};

enum class RouteScores { softmax, sigmoid };

/// Chooses `used` experts for each row. An output row holds their indices as floats, best first and
/// the lower first on a tie; then their weights; then the shared expert's weight.
struct RouteOp {
  static constexpr std::string_view name = "Route";

  ActivationId input = 0;
  RmsNorm norm;
  Tensor router;            ///< [experts, width] in F32, since rounding would change the choice.
  std::vector<float> bias;  ///< Empty, or added to the logits.
  RouteScores scores = RouteScores::softmax;
  std::vector<float> choice_bias;  ///< Empty, or added to the scores for choosing alone.
  int used = 0;
  /// A weight is `scale` times its score, over the sum of the chosen scores plus this if it is set.
  std::optional<float> sum_epsilon;
  float scale = 1;
  std::vector<float> expert_scales;  ///< Empty, or a further factor on each expert's weight.
  /// The shared expert's weight is sigmoid(shared_gate . the normalised input), or 1 if this is
  /// empty.
  std::vector<float> shared_gate;
  ActivationId output = 0;  ///< [2 * used + 1]
};

/// A bounded form of silu(gate) * up. With g = min(gate, limit) and u = clamp(up, -limit, limit),
/// it is g * sigmoid(slope * g) * (u + 1).
struct ClampedSwiglu {
  float limit = 0;
  float slope = 0;
};

/// With x the normalised row, adds weight * down(nonlinearity(gate(x)) * up(x)) to the row for each
/// of its chosen experts, and the shared expert's result times its weight.
struct ExpertsOp {
  static constexpr std::string_view name = "Experts";

  ActivationId residual = 0;
  RmsNorm norm;
  ActivationId route = 0;              ///< A Route op's output.
  Tensor gate;                         ///< [experts, hidden, width]
  Tensor up;                           ///< [experts, hidden, width]
  Tensor down;                         ///< [experts, width, hidden]
  std::optional<ActivationId> shared;  ///< Computed by ordinary Linear ops.
  /// Each is empty, or has a value for each row of its tensor, expert by expert.
  std::vector<float> gate_bias;
  std::vector<float> up_bias;
  std::vector<float> down_bias;
  Nonlinearity nonlinearity = Nonlinearity::silu;
  std::optional<ClampedSwiglu> clamped;  ///< If set, it joins gate and up instead.
  /// If set, the weighted sum is stored here, and the residual stays as it is.
  std::optional<ActivationId> output;
};

/// A causal convolution of each channel by itself. Its state is the last `taps - 1` inputs, as
/// [age, oldest first][channel] floats.
struct ChannelConv {
  static constexpr int max_taps = 8;

  int taps = 0;                ///< At least 2.
  std::vector<float> weights;  ///< [channel][tap]. The last tap multiplies the current token.

  [[nodiscard]] int channels() const { return static_cast<int>(std::ssize(weights) / taps); }
};

/// LFM2's mixer. The input is b, c and x side by side, and output = c * conv(b * x).
struct ShortConvOp {
  static constexpr std::string_view name = "ShortConv";

  ActivationId input = 0;
  ChannelConv conv;
  ActivationId output = 0;
  /// The middle tap, of an odd number, multiplies the current token. A segment is then a whole
  /// sequence with zeros beyond its ends, and the state plays no part.
  bool centered = false;
};

/// DFlash2's causal convolution over a block (see BlockMask), with zeros before its first row. Each
/// row corrects the weights, by one number for each tap and group of channels:
///
///     correction = corrections[row][first_correction + k * groups + c / group_width]
///     output[row][c] = sum over taps k of (weights[k][c] + correction) * input[row - k][c]
struct BlockConvOp {
  static constexpr std::string_view name = "BlockConv";

  ActivationId input = 0;
  int taps = 0;
  std::vector<float> weights;  ///< [tap][channel]
  ActivationId corrections = 0;
  int first_correction = 0;
  int group_width = 0;       ///< It divides the number of channels.
  bool accumulates = false;  ///< The result is added to the output.
  ActivationId output = 0;
};

/// The gated delta rule. The input, which the op may overwrite, holds side by side: queries and
/// keys [key_heads][key_width], values and gates [value_heads][value_width], then alpha and beta
/// [value_heads]. Queries, keys and values pass through silu(conv()). Each query and key head is
/// divided by sqrt(its sum of squares + l2_epsilon), and queries by sqrt(key_width) too. Value head
/// h uses key head `key_head_of(h)`, and has a matrix S [key_width][value_width]. For each token:
///
///     S *= exp(decay_rate[h] * softplus(alpha[h] + time_bias[h]))
///     S += k * (sigmoid(beta[h]) * (v - S'k))'
///     output = output_norm(S'q) * silu(gate)
///
/// Its state is the convolution's, then each S, as floats.
struct DeltaNetOp {
  static constexpr std::string_view name = "DeltaNet";

  ActivationId input = 0;
  int key_heads = 0;
  int key_width = 0;
  int value_heads = 0;
  int value_width = 0;
  ChannelConv conv;
  float l2_epsilon = 0;
  std::vector<float> decay_rate;  ///< Negative.
  std::vector<float> time_bias;
  RmsNorm output_norm;      ///< [value_width]
  ActivationId output = 0;  ///< [value_heads * value_width]
  /// The value heads that share a key head are neighbours. Otherwise the key heads take turns.
  bool adjacent_values = false;

  [[nodiscard]] int key_head_of(int value_head) const {
    return adjacent_values ? value_head / (value_heads / key_heads) : value_head % key_heads;
  }
};

/// Each row of the output is the input's row at the position before, or zeros at position 0. Its
/// state is the latest row of the input, and all of a program's Carry ops have the same one.
struct CarryOp {
  static constexpr std::string_view name = "Carry";

  /// Without one, it takes rows of zeros and leaves the state alone, so it only recalls that.
  std::optional<ActivationId> input;
  int width = 0;
  ActivationId output = 0;
};

/// Drops the rows that need no output: row i of each listed activation becomes its row
/// Batch::outputs[i].row, and the ops up to the next Select run on those rows alone. None of
/// them may have state.
struct KeepOutputsOp {
  static constexpr std::string_view name = "KeepOutputs";

  std::vector<ActivationId> activations;
};

/// Applies each output's Selection to its logits, in place, and yields its Prediction. It ends an
/// entry point, and follows KeepOutputs.
struct SelectOp {
  static constexpr std::string_view name = "Select";

  ActivationId logits = 0;
  /// Unless it is 0, each logit x first becomes soft_cap * tanh(x / soft_cap).
  float soft_cap = 0;
};

using Op = std::variant<EmbedOp, UnfoldOp, LinearOp, AttentionOp, NormOp, RouteOp, ExpertsOp,
                        ShortConvOp, BlockConvOp, DeltaNetOp, CarryOp, KeepOutputsOp, SelectOp>;

}  // namespace kamerton
