#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "formats/tensor.h"
#include "program/ops/common.h"

/// Lookups and products.
namespace kamerton {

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

/// Looks up hashes of each token with those before it, in a table that is too large to load. With
/// t[0] the token and t[k] the one k places before, the n-gram's hash is the exclusive or of
/// t[k] * multipliers[k] over k < n, in 64 bits. Before the sequence's start, and from the latest
/// `separator` before the token backwards, t[k] is the separator.
///
/// Its state is the last `multipliers.size() - 1` tokens, oldest first, each as a float that is one
/// more than its id, or 0 before the start.
struct NgramOp {
  static constexpr std::string_view name = "Ngram";

  /// One lookup: row `first_row + the n-gram's hash % rows`.
  struct Head {
    int n = 0;
    std::int64_t first_row = 0;
    std::int64_t rows = 0;
  };

  Tensor table;
  std::vector<std::uint64_t> multipliers;
  std::vector<Head> heads;
  Token separator = 0;
  ActivationId output = 0;  ///< The heads' rows side by side.
};

}  // namespace kamerton
