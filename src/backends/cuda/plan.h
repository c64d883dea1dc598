#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "backends/cuda/attention.h"
#include "backends/cuda/experts.h"
#include "backends/cuda/kernels/select.h"
#include "backends/cuda/linear.h"
#include "backends/cuda/mixers.h"

namespace kamerton::cuda {

struct Embed {
  Lookup tokens;
  std::optional<Lookup> positions;
};

struct KeepOutputs {
  struct Rows {
    float* values;
    int width;
  };
  std::vector<Rows> activations;
};

/// A stage's ops, bound to addresses in an arena. Making one touches no device.
struct Plan {
  struct Entry {
    /// Nothing for an absent op.
    std::variant<std::monostate, Embed, Unfolding, Linear, Attention, Norm, ShortConv, DeltaNet,
                 Route, Experts, KeepOutputs, Selector>
        op;
    bool runs_on_outputs;
    Lookahead lookahead;
    std::vector<Placement> streamed;
  };

  /// Select writes to `results`.
  Plan(const Program& program, OpRange range, const StageOptions& options, const Settings& settings,
       Arena& arena, SelectResult* results);

  /// Null unless the stage ends in Select.
  [[nodiscard]] const Selector* selector() const;
  [[nodiscard]] int vocabulary() const {
    return selector() != nullptr ? selector()->vocabulary : 0;
  }

  std::vector<Entry> entries;
  std::vector<float*> activations;  ///< Null where the stage has no use for one.
  std::vector<StateSlots> states;   ///< Of each recurrent op, in order.
  Workspace workspace;
  std::byte* step = nullptr;
  std::byte* portable_page = nullptr;
};

void enqueue(const Plan::Entry& entry, const Context& context);

}  // namespace kamerton::cuda
