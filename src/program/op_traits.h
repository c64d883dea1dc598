#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "program/ops.h"

/// What code outside the back ends needs to know about an op. Each op states all of it in one
/// function, and a new op does not compile until it has one.
namespace kamerton {

/// How an op uses its tensors, which decides its cost and where they may lie.
enum class TensorUse {
  none,
  lookup,    ///< It reads one row of each for a batch row.
  unloaded,  ///< It reads a few rows of each for a batch row, from the file as it needs them.
  product,   ///< It multiplies every batch row by each.
  heads,    ///< It multiplies each head of a batch row by its own matrix. They stay with its cache.
  routing,  ///< The same, but to choose experts, so that rounding can change the result greatly.
  experts,  ///< It multiplies a batch row by the few experts that were chosen for it.
};

/// The keys and values that an op keeps or reads.
struct KvShape {
  int heads = 0;
  int head_width = 0;
  int window = 0;             ///< 0 for none.
  std::optional<int> shared;  ///< See CacheChoice.
  bool has_values = true;     ///< Otherwise it keeps keys alone.

  bool operator==(const KvShape&) const = default;
};

struct OpTraits {
  std::string_view name;
  /// Tells apart those uses of an op that take different kernels: "windowed", "Q4_K".
  std::string_view variant;

  std::vector<ActivationId> reads;
  std::vector<ActivationId> writes;

  std::vector<const Tensor*> tensors;
  TensorUse tensor_use = TensorUse::none;
  /// What adapters add to those tensors. The terms' own are not among them.
  std::vector<const LowRankTerm*> terms;
  /// For TensorUse::experts: the output of the Route op that chose them.
  ActivationId route = 0;

  std::optional<KvShape> kv;
  /// The multiply-adds for each pair of a row and a position that it attends to.
  std::int64_t work_per_score = 0;
  /// Its share of a sequence's recurrent state.
  std::size_t state_floats = 0;
  bool shares_state = false;  ///< With the other ops that say so.

  /// Each row's result depends on that row of its activations alone.
  bool row_wise = false;
  /// It reads later rows, so a sequence must be one segment, from position 0.
  bool whole_sequences = false;
  /// It takes each segment as a block, and so runs only in decode batches.
  bool blocks = false;
  /// It reads Batch::memories, or only writes what such an op will read.
  bool reads_memory = false;
  bool writes_memory = false;
  /// Set if it has learnt this many positions, and has none beyond them.
  std::optional<std::int64_t> positions;
};

OpTraits traits_of(const Op& op);

}  // namespace kamerton
