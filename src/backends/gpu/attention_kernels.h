#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>

#include "backends/gpu/operation.h"

/// The kernels that attend, and which of them a device gets.
namespace kamerton::gpu {

/// A strict recipe for kernels/cache.cl, kernels/heads.cl and `files`, whose work-groups hold that
/// many queries.
Recipe heads_recipe(const Resources& resources, const AttentionOp& op, int value_width, int queries,
                    std::initializer_list<std::string_view> files);

struct AttentionOperands {
  AttentionShape shape;
  const Buffer& input;
  const Buffer& output;
  const Buffer& keys;
  const Buffer& values;
  const Buffer& query_norm;
  const Buffer& key_norm;
  const Buffer& frequencies;
  const Buffer& sinks;
  const Buffer& spans;
  const Buffer& partials;  ///< Scratch::results, of `partial_bytes`.

  [[nodiscard]] int group() const { return shape.heads / shape.kv_heads; }
};

/// For that many splits of a query, summed over all queries of a launch.
constexpr std::size_t partial_bytes(int value_width, std::size_t splits) {
  return sizeof(float) * (value_width + 4) * splits;
}

/// Attends for the segments that have several rows, whose heads have been prepared.
class PromptAttention {
 public:
  /// `value_width` is as in AttentionBuffers.
  PromptAttention(Resources& resources, const AttentionOp& op, int value_width);

  /// How many work-groups should share the positions of each query, where a row sees up to `seen`.
  [[nodiscard]] int splits_for(const AttentionOperands& operands, SegmentRun run, int rows,
                               int seen) const;
  /// It passes over the run's segments of one row.
  void launch(Queue& queue, const AttentionOperands& operands, const DeviceBatch& batch,
              SegmentRun run, int splits) const;

 private:
  [[nodiscard]] bool build_matrices(Resources& resources, const AttentionOp& op,
                                    const Recipe& plain);
  [[nodiscard]] Grid grid_for(const AttentionOperands& operands, SegmentRun run, int splits) const;

  int value_width_;
  int queries_ = 0;  ///< In one work-group,
  int slices_ = 1;   ///< of which this many share them.
  Kernel attend_;
  /// The rest is for attention_matrices.glsl.
  std::optional<Kernel> merge_;
  int filling_queries_ = 0;  ///< Counting each split, as many as fill the device.
};

/// Segments of which those with one row are to attend.
struct LoneRows {
  int first = 0;
  int count = 0;
  int least_seen = 0;  ///< Positions, by any one row.
  int most_seen = 0;
  int most_splits = 1;
  bool fused = false;  ///< Their heads have not been prepared.
};

/// Attends for the segments that have one row.
class LoneAttention {
 public:
  LoneAttention(Resources& resources, const AttentionOp& op, int value_width);

  /// Whether `launch` can prepare the heads too, if no row needs another's key.
  [[nodiscard]] bool can_fuse() const { return can_fuse_; }
  void launch(Queue& queue, const AttentionOperands& operands, const DeviceBatch& batch,
              const LoneRows& rows) const;

 private:
  void build_teams(Resources& resources, const AttentionOp& op);
  void launch_teams(Queue& queue, const AttentionOperands& operands, const DeviceBatch& batch,
                    const LoneRows& rows) const;

  int value_width_;
  int queries_ = 0;  ///< In one work-group of `attend_`.
  bool can_fuse_ = true;
  Kernel attend_;
  Kernel merge_;
  /// The rest is for attention_teams.glsl, whose program with splits is then `attend_`.
  std::optional<Kernel> attend_short_;
  int short_slots_ = 0;
  int filling_splits_ = 0;  ///< As many as give each compute unit one work-group of a row.
  const Buffer* arrivals_ = nullptr;
};

}  // namespace kamerton::gpu
