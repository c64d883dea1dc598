#pragma once

#include <compare>
#include <functional>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "backends/cuda/batch_buffer.h"
#include "backends/cuda/blas.h"
#include "backends/cuda/kernels/bridge.h"
#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/rows.h"
#include "backends/cuda/kernels/select.h"
#include "backends/cuda/kernels/selective_scan.h"
#include "backends/cuda/prefetcher.h"
#include "backends/cuda/settings.h"
#include "backends/cuda/streamer.h"
#include "backends/cuda/workspace.h"

/// For each shape of batch, a stage's ops are lowered once to a list of passes, and neighbours in
/// that list are fused. Running a batch only launches the passes in order.
namespace kamerton::cuda {

/// All that the choice of passes may depend on.
struct BatchShape {
  int rows = 0;
  int outputs = 0;
  bool has_single_rows = false;
  bool decodes = false;  ///< See Phase.
  bool adapted = false;  ///< Some row has a scale for an adapter.
  bool has_media = false;

  auto operator<=>(const BatchShape&) const = default;
};

/// What a pass is launched with.
struct Context {
  Stream& stream;
  const Settings& settings;
  const Workspace& workspace;
  Blas* blas;
  Streamer* streamer;
  Prefetcher* prefetcher;
  const DeviceBatch& batch;
  const BatchBuffer& buffer;
  SelectResult* results;
  std::function<void()> mark;  ///< Notes the time, in a profile.
};

class Attention;
class Convolution;
class Scan;

/// A pass that fuses with no other.
using Launch = std::function<void(const Context&)>;

/// Gives the sums of a product, split or from cuBLAS, their epilogue.
struct FinishSums {
  RawProducts raw;
  Product product;
  int tokens = 0;
  const float* token_scales = nullptr;  ///< Those of cuBLAS's operand.
};

struct Normalize {
  NormLayer layer;
  int rows = 0;
  ChainLink link;
};

/// Converts the input of a product with several tokens.
struct PrepareOperand {
  Input input;
  OperandLayout layout = OperandLayout::plain;
  Operand operand;
  bool spent_input = false;  ///< No later op reads it, so a fused pass need not store it.
  RawProducts addends;       ///< Set by fusion.
};

struct Attend {
  const Attention* op = nullptr;
  Lookahead lookahead;
  UnfinishedInput unfinished;  ///< Set by fusion.
};

struct Convolve {
  const Convolution* op = nullptr;
  ChainLink link;
};

struct ScanRows {
  const Scan* op = nullptr;
  ChainLink link;
  ScanNeighbours neighbours;  ///< Set by fusion.
};

struct MixRows {
  MixLayer layer;
  int rows = 0;
  ChainLink link;
  /// The index of its Mix op. If it has none, that of one which could do its work.
  std::optional<int> mix;
};

struct SpreadRows {
  SpreadLayer layer;
  int rows = 0;
  ChainLink link;
};

/// Quantised matrices times one token, or the few of a decode batch.
struct MultiplyRows {
  Input input;
  Product product;
  int tokens = 0;
  Lookahead lookahead;
  Rider rider;  ///< Set by fusion.
};

/// Only fusion makes a Bridge.
using Pass = std::variant<Launch, FinishSums, Normalize, PrepareOperand, Attend, Convolve, ScanRows,
                          MixRows, SpreadRows, MultiplyRows, Routing, Bridge>;

/// What an op is lowered with.
struct Lowering {
  const Settings& settings;
  const Workspace& workspace;
  BatchShape shape;
  int rows;  ///< Of the batch, or of its outputs after KeepOutputs.
  bool on_outputs;
  Lookahead lookahead;
  std::vector<Pass>& passes;

  void add(Pass pass) const { passes.push_back(std::move(pass)); }

  /// In decode, a tiling must not depend on how many rows there are.
  [[nodiscard]] int rows_to_tile() const { return shape.decodes ? max_decode_rows : rows; }

  [[nodiscard]] ChainLink link() const {
    return {lookahead, settings.overlap && shape.rows == 1 ? &settings.hardware : nullptr};
  }
};

/// Lets passes do the work of those just before them as they read their input, which saves kernels
/// and trips through memory.
std::vector<Pass> fuse(std::vector<Pass> passes, const BatchShape& shape);

void launch(std::span<const Pass> passes, const Context& context);

}  // namespace kamerton::cuda
