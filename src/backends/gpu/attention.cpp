#include "backends/gpu/attention.h"

#include <algorithm>
#include <limits>
#include <optional>

namespace kamerton::gpu {
namespace {

/// The most rows of a decode batch.
int most_decoded(const StageLimits& limits) {
  return std::min(max_decode_rows, limits.drafts ? limits.rows : limits.segments);
}

/// In one work-group of `prepare_heads`.
int prepared_queries(const Heads& heads) {
  return std::clamp(heads.queries / heads.kv, 1, heads.width > 2 * group_lanes ? 4 : 8);
}

class Attention final : public Operation {
 public:
  Attention(Resources& resources, const AttentionOp& op, const AttentionBuffers& buffers)
      : cross_(op.cross()),

        span_tokens_(op.indexed() != nullptr ? op.indexed()->span_tokens : 0),
        most_splits_(resources.settings().attention_splits),
        prepared_queries_(prepared_queries(op.heads)),
        operands_{
            .shape = shape_of(op),
            .input = buffers.input,
            .output = buffers.output,
            .keys = *buffers.cache.front().buffer,
            .values = *buffers.cache.back().buffer,
            .query_norm = resources.upload(op.heads.query_norm),
            .key_norm = resources.upload(op.heads.key_norm),
            .frequencies = resources.upload(frequencies_and_axes(op.heads.rope)),
            .sinks = resources.upload(op.heads.sinks),
            .spans = op.indexed() != nullptr ? resources.activation(op.indexed()->spans) : none_,
            .partials = resources.scratch(Scratch::results,
                                          partial_bytes(buffers.value_width, op.heads.queries) *
                                              most_splits_ * most_decoded(resources.limits()))} {
    if (!op.stores_only()) {
      lone_.emplace(resources, op, buffers.value_width);
    }
    if (op.indexed() != nullptr) {
      operands_.shape.budget = resources.width(op.indexed()->spans);
    } else if (!op.stores_only()) {
      prompt_.emplace(resources, op, buffers.value_width);
    }
    prepare_ = resources.kernel(
        heads_recipe(resources, op, buffers.value_width, prepared_queries_, {}), "prepare_heads");
  }

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    const std::span<const Segment> attending = cross_ ? batch.host.memories : batch.host.segments;
    const bool decodes = batch.host.phase == Phase::decode;
    const bool all_lone = decodes || span_tokens_ > 0;
    LoneRows lone{.first = cross_ ? batch.packed.memories().first : 0,
                  .count = all_lone ? rows : static_cast<int>(attending.size()),
                  .least_seen = std::numeric_limits<int>::max()};
    int longest = 0;
    int prompt_context = 0;
    for (const Segment& segment : attending) {
      longest = std::max(longest, segment.rows);
      if (all_lone || segment.rows == 1) {
        lone.least_seen = std::min(lone.least_seen, most_seen(segment.position + 1));
        lone.most_seen = std::max(lone.most_seen, most_seen(segment.position + segment.rows));
      } else {
        prompt_context = std::max(prompt_context, segment.position + segment.rows);
      }
    }
    // In a decode batch, a row's splits must not depend on how many others there are.
    lone.most_splits = decodes ? most_splits_ : std::max(1, most_splits_ / lone.count);
    // A tentative segment is listed as lone rows, and they need each other's keys in the cache.
    lone.fused = longest == 1 && lone_ && lone_->can_fuse();

    if (!lone.fused) {
      const int tiles = std::max(1, divide_up(operands_.group(), prepared_queries_));
      queue.launch(prepare_, {tiles, operands_.shape.kv_heads, rows}, operands_.input,
                   operands_.keys, operands_.values, batch.buffer, operands_.shape,
                   operands_.query_norm, operands_.key_norm, operands_.frequencies);
    }
    if (prompt_ && longest > 1 && !all_lone) {
      const SegmentRun run{lone.first, lone.count, longest};
      prompt_->launch(queue, operands_, batch, run,
                      prompt_->splits_for(operands_, run, rows, most_seen(prompt_context)));
    }
    if (lone_ && lone.most_seen > 0) {
      lone_->launch(queue, operands_, batch, lone);
    }
  }

 private:
  /// The most positions that a row sees in a context up to this long.
  [[nodiscard]] int most_seen(int context) const {
    const AttentionShape& shape = operands_.shape;
    const int limit = span_tokens_ > 0 ? (shape.budget + 1) * span_tokens_ - 1 : shape.window;
    return limit > 0 ? std::min(context, limit) : context;
  }

  bool cross_;
  int span_tokens_;  ///< 0 unless the mask is indexed.
  int most_splits_;
  int prepared_queries_;
  Buffer none_;
  AttentionOperands operands_;
  Kernel prepare_;
  std::optional<LoneAttention> lone_;
  std::optional<PromptAttention> prompt_;
};

}  // namespace

AttentionShape shape_of(const AttentionOp& op) {
  return {.heads = op.heads.queries,
          .kv_heads = op.heads.kv,
          .gated = flag(op.heads.gated),
          .head_gates = flag(op.heads.head_gates),
          .input_width = static_cast<int>(op.input_width()),
          .window = op.window(),
          .bidirectional = flag(op.bidirectional() || op.cross() || op.sees_block()),
          .reach = op.reach(),
          .rope_pairs = static_cast<int>(op.heads.rope.frequencies.size()),
          .rope_adjacent = flag(op.heads.rope.pairing == RopePairing::adjacent),
          .rope_magnitude = op.heads.rope.magnitude,
          .rope_offset = op.heads.rope.offset,
          .query_epsilon = op.heads.query_norm ? op.heads.query_norm->epsilon : 0,
          .key_epsilon = op.heads.key_norm ? op.heads.key_norm->epsilon : 0,
          .normalizes_values = flag(op.heads.value_epsilon.has_value()),
          .value_epsilon = op.heads.value_epsilon.value_or(0),
          .scale = op.heads.scale,
          .growth_rate = op.heads.growth.rate,
          .growth_period = op.heads.growth.period};
}

std::vector<float> frequencies_and_axes(const Rope& rope) {
  std::vector<float> values = rope.frequencies;
  values.insert(values.end(), rope.axes.begin(), rope.axes.end());
  return values;
}

std::unique_ptr<Operation> make_attention(Resources& resources, const AttentionOp& op,
                                          const AttentionBuffers& buffers) {
  return std::make_unique<Attention>(resources, op, buffers);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const AttentionOp& op) {
  Resources& resources = shop.resources;
  return make_attention(
      resources, op,
      {resources.activation(op.input),
       resources.activation(op.stores_only() ? op.input : op.output), shop.cache, op.heads.width});
}

}  // namespace kamerton::gpu
