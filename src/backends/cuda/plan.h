#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "backends/cuda/attention.h"
#include "backends/cuda/conformer.h"
#include "backends/cuda/experts.h"
#include "backends/cuda/index.h"
#include "backends/cuda/kernels/block_conv.h"
#include "backends/cuda/kernels/select.h"
#include "backends/cuda/latent_attention.h"
#include "backends/cuda/linear.h"
#include "backends/cuda/media.h"
#include "backends/cuda/mixers.h"
#include "backends/cuda/rows.h"

namespace kamerton::cuda {

struct Embed {
  Lookup tokens;
  std::optional<Lookup> positions;
  TableTerms terms;

  void lower(const Lowering& lowering) const;
};

struct Unfold {
  Unfolding unfolding;

  void lower(const Lowering& lowering) const;
};

struct BlockConv {
  BlockConvLayer layer;

  void lower(const Lowering& lowering) const;
};

struct KeepOutputs {
  struct Rows {
    float* values;
    int width;
  };
  std::vector<Rows> activations;

  void lower(const Lowering& lowering) const;
};

struct Select {
  Selector selector;  ///< Each batch says where its results go.

  void lower(const Lowering& lowering) const;
};

/// A stage's ops, bound to addresses in an arena. Making one touches no device.
struct Plan {
  using BoundOp =
      std::variant<Embed, Unfold, Linear, Attention, LatentAttention, Index, Norm, Hadamard, Mix,
                   Spread, Convolution, BlockConv, Scan, DeltaNet, Route, Experts, Splice, Gather,
                   Fold, Pointwise, Subsample, RelativeAttention, GluConv, KeepOutputs, Select>;

  struct Entry {
    std::optional<BoundOp> op;  ///< Nothing for an absent op.
    bool runs_on_outputs = false;
    Lookahead lookahead;
    Lookahead few_rows_lookahead;
    std::optional<int> group;  ///< Of `streamed`.
  };

  /// With `apart`, no pass does the work of two ops, and the time is marked around each op.
  enum class Fusion { fused, apart };

  Plan(const Program& program, OpRange range, const StageOptions& options, const Settings& settings,
       Arena& arena);

  /// Fills the caches of experts, and their pinned memory.
  void load_experts(int device) const;

  /// The first that the CPU can run, if any.
  [[nodiscard]] const HostedExperts* hosted_experts() const;

  /// Whether the host works for such a batch between its launches, which a graph cannot hold.
  [[nodiscard]] static bool needs_host(std::span<const Entry> part, const BatchShape& shape);

  /// Null unless the part ends in Select.
  [[nodiscard]] static const Selector* selector(std::span<const Entry> part);

  /// The passes that take such batches through some of the entries. They point into the plan and
  /// the settings.
  [[nodiscard]] std::vector<Pass> lower(std::span<const Entry> part, const BatchShape& shape,
                                        const Settings& settings, Fusion fusion) const;

  CacheMemory cache;
  std::vector<Entry> entries;
  std::vector<StreamedGroup> streamed;
  std::vector<float*> activations;  ///< Null where the stage has no use for one.
  Workspace workspace;
  Acceptor acceptor;
  int vocabulary = 0;  ///< 0 without a Select op.
  std::byte* batch = nullptr;

 private:
  void begin_streamed(const Program& program, int index, Arena& arena);
};

}  // namespace kamerton::cuda
