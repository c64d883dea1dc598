#pragma once

#include <memory>

#include "backends/gpu/device_batch.h"
#include "backends/gpu/kernels/shared.h"
#include "backends/gpu/matrix.h"
#include "base/arithmetic.h"

namespace kamerton::gpu {

/// An op made ready on the device.
class Operation {
 public:
  Operation() = default;
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  /// `rows` is never 0. After KeepOutputs, it counts the outputs.
  virtual void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const = 0;
  /// The op's part of Stage::accept, if it has a recurrent state.
  virtual void accept(Queue& /*queue*/, const Segment& /*kept*/) const {}
};

/// What an op is built from.
struct Workshop {
  Resources& resources;
  MatrixStore& matrices;
  int most_rows;
  std::span<const Slots> cache;  ///< The op's part, if it has one.
  bool on_outputs = false;       ///< The op follows KeepOutputs.
};

std::unique_ptr<Operation> prepare(const Workshop& shop, const EmbedOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const UnfoldOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const LinearOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const AttentionOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const LatentAttentionOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const IndexOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const NormOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const HadamardOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const MixOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const SpreadOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const RouteOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const ExpertsOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const ShortConvOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const SiluConvOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const BlockConvOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const ScanOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const DeltaNetOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const CarryOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const SpliceOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const GatherOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const FoldOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const PointwiseOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const SubsampleOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const RelativeAttentionOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const GluConvOp& op);
std::unique_ptr<Operation> prepare(const Workshop& shop, const KeepOutputsOp& op);

/// The work-groups that give each of `lanes` a work-item.
constexpr int groups_for(int lanes) {
  return divide_up(lanes, group_lanes);
}

inline Strip strip_of(const Resources& resources, Columns columns) {
  return {columns.first, resources.width(columns.activation)};
}

/// Kernels take no `bool`.
constexpr int flag(bool value) {
  return value ? 1 : 0;
}

}  // namespace kamerton::gpu
