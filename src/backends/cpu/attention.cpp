#include "backends/cpu/attention.h"

#include <algorithm>
#include <cmath>

namespace kamerton::cpu {
namespace {

/// About this many queries go through a page together.
constexpr int block_queries = 96;
/// Fewer pages than this are not worth a task of their own.
constexpr int min_split_pages = 2;

/// Runs in up to three rounds: keys and values are stored; blocks of queries attend, one KV head a
/// task; and if there were too few blocks for the threads, so that each was split over ranges of
/// pages, the parts are merged in order.
class AttentionOperation final : public Operation {
 public:
  AttentionOperation(const AttentionOp& op, const Settings& settings, KvCache& cache, int layer,
                     Rotations& rotations)
      : op_(op),
        kernels_(settings.kernels),
        cache_(cache),
        rotations_(rotations),
        layer_(layer),
        query_stride_(op.heads.gated ? 2 : 1),
        group_(op.heads.queries / op.heads.kv),
        block_rows_(std::max(1, block_queries / std::max(1, group_))),
        padded_width_(round_up(op.heads.width, panel_rows)),
        max_queries_(static_cast<std::size_t>(block_rows_) * group_),
        partial_floats_(round_up(max_queries_ * (padded_width_ + 2), panel_rows)) {
    blocks_.reserve(settings.limits.rows / block_rows_ + 2 * settings.limits.segments);
    parts_ = shared().add<float>(partial_floats_ * 2 * wanted_tasks(settings.most_threads()));
    whole_ = per_thread().add<float>(partial_floats_);
    queries_ = per_thread().add<float>(max_queries_ * op.heads.width);
    scores_ = per_thread().add<float>(max_queries_ * page_tokens);
    lane_totals_ = per_thread().add<float>(max_queries_ * panel_rows);
    expanded_ = per_thread().add<float>(static_cast<std::size_t>(page_tokens) * padded_width_);
  }

  void run(const Context& context) override {
    rotations_.update(context);
    list_blocks(context.batch);
    const int units = static_cast<int>(blocks_.size()) * op_.heads.kv;
    // A lone token is stored sooner than other threads could be told about it.
    Context storing = context;
    storing.threads = context.rows == 1 && op_.heads.kv <= 2 ? 1 : context.threads;
    if (!op_.cross()) {
      storing.for_each(units, [&](int unit, std::byte* scratch) { store(context, unit, scratch); });
    }
    if (op_.stores_only()) {
      return;
    }

    const int splits = count_splits(units, context.threads);
    if (splits == 1) {
      context.for_each(units, [&](int unit, std::byte* scratch) {
        attend(context, unit, 0, 1, whole_.in(scratch), scratch);
        merge(context, unit, 1, whole_.in(scratch));
      });
      return;
    }
    float* parts = parts_.in(context.shared_scratch);
    context.for_each(units * splits, [&](int task, std::byte* scratch) {
      attend(context, task / splits, task % splits, splits, parts + task * partial_floats_,
             scratch);
    });
    context.for_each(units, [&](int unit, std::byte* /*scratch*/) {
      merge(context, unit, splits, parts + partial_floats_ * unit * splits);
    });
  }

 private:
  /// Consecutive rows of one segment. A *unit* is one KV head of one block.
  struct Block {
    const Segment* segment;
    const PageId* page_table;
    int first_row;
    int rows;
    int position;
    int first_page;  ///< Of those that any of its rows sees.
    int pages;
  };

  static int wanted_tasks(int threads) { return threads == 1 ? 1 : 2 * threads; }

  /// The positions that all of a segment's rows see alike, or 0 where they attend causally.
  [[nodiscard]] int common_length(const Segment& segment) const {
    return op_.cross()           ? segment.position
           : op_.bidirectional() ? segment.position + segment.rows
                                 : 0;
  }

  /// Later rows cost more. They come first, so that the tasks left to even things out are small.
  void list_blocks(const Batch& batch) {
    blocks_.clear();
    for (const Segment& segment : op_.cross() ? batch.memories : batch.segments) {
      const int common = common_length(segment);
      for (int end = segment.rows; end > 0; end -= block_rows_) {
        const int first = std::max(0, end - block_rows_);
        const int position = segment.position + first;
        const int oldest = op_.window() > 0 ? std::max(0, position + 1 - op_.window()) : 0;
        const int length = common > 0 ? common : segment.position + end;
        blocks_.push_back({.segment = &segment,
                           .page_table = segment.page_table(cache_.group()).data(),
                           .first_row = segment.first_row + first,
                           .rows = end - first,
                           .position = position,
                           .first_page = oldest / page_tokens,
                           .pages = divide_up(length, page_tokens) - oldest / page_tokens});
      }
    }
  }

  [[nodiscard]] const Block& block_of(int unit) const { return blocks_[unit % blocks_.size()]; }
  [[nodiscard]] int kv_head_of(int unit) const { return unit / static_cast<int>(blocks_.size()); }

  [[nodiscard]] int count_splits(int units, int threads) const {
    int pages = 0;
    for (const Block& block : blocks_) {
      pages = std::max(pages, block.pages);
    }
    return std::max(1, std::min(divide_up(wanted_tasks(threads), units), pages / min_split_pages));
  }

  [[nodiscard]] float* head_at(Rows rows, int row, int head) const {
    return rows[row] + static_cast<std::ptrdiff_t>(head) * op_.heads.width;
  }

  /// Its gates, if it has any, follow it.
  [[nodiscard]] const float* query_at(const Context& context, int row, int head) const {
    return head_at(context.activations[op_.input], row, head * query_stride_);
  }

  [[nodiscard]] PartialAttention partial_at(float* memory) const {
    float* peaks = memory + max_queries_ * padded_width_;
    return {memory, peaks, peaks + max_queries_};
  }

  void normalize_and_rotate(const std::optional<RmsNorm>& norm, int row, float* head) const {
    if (norm) {
      kernels_.normalize(head, norm->weight.data(), norm->epsilon, op_.heads.width, head);
    }
    rotations_.rotate(row, head);
  }

  void store(const Context& context, int unit, std::byte* scratch) const {
    const Block& block = block_of(unit);
    const int head = kv_head_of(unit);
    const Rows input = context.activations[op_.input];
    const auto width = static_cast<std::size_t>(op_.heads.width);
    const int key_head = op_.heads.queries * query_stride_ + head;
    for (int index = 0; index < block.rows; ++index) {
      const int row = block.first_row + index;
      const int position = block.position + index;
      float* key = head_at(input, row, key_head);
      normalize_and_rotate(op_.heads.key_norm, row, key);
      cache_.write({layer_, head, block.page_table[position / page_tokens], position % page_tokens},
                   {key, width}, {head_at(input, row, key_head + op_.heads.kv), width}, scratch);
    }
  }

  void attend(const Context& context, int unit, int split, int splits, float* result,
              std::byte* scratch) const {
    const Block& block = block_of(unit);
    const int kv_head = kv_head_of(unit);
    const Rows queries{queries_.in(scratch), op_.heads.width};
    for (int query = 0; query < block.rows * group_; ++query) {
      const int row = block.first_row + query / group_;
      float* head = queries[query];
      std::copy_n(query_at(context, row, kv_head * group_ + query % group_), op_.heads.width, head);
      normalize_and_rotate(op_.heads.query_norm, row, head);
      std::transform(head, head + op_.heads.width, head,
                     [scale = op_.heads.scale](float value) { return value * scale; });
    }
    kernels_.attend({.cache = cache_.view(layer_, kv_head),
                     .pages = block.page_table,
                     .first_page = block.first_page + block.pages * split / splits,
                     .end_page = block.first_page + block.pages * (split + 1) / splits,
                     .queries = queries.first,
                     .query_count = block.rows * group_,
                     .first_position = block.position,
                     .queries_per_position = group_,
                     .window = op_.window(),
                     .length = common_length(*block.segment),
                     .result = partial_at(result),
                     .scores = scores_.in(scratch),
                     .lane_totals = lane_totals_.in(scratch),
                     .expanded = expanded_.in(scratch)});
  }

  /// Writes a unit's output from its `splits` consecutive partial results.
  void merge(const Context& context, int unit, int splits, float* parts) const {
    const Block& block = block_of(unit);
    const auto part = [&](int split) { return partial_at(parts + split * partial_floats_); };
    for (int query = 0; query < block.rows * group_; ++query) {
      float peak = part(0).peaks[query];
      for (int split = 1; split < splits; ++split) {
        peak = std::max(peak, part(split).peaks[query]);
      }
      const auto share = [&](int split) { return std::exp(part(split).peaks[query] - peak); };
      float total = 0;
      for (int split = 0; split < splits; ++split) {
        total += share(split) * part(split).totals[query];
      }
      const int row = block.first_row + query / group_;
      const int head = kv_head_of(unit) * group_ + query % group_;
      float* output = head_at(context.activations[op_.output], row, head);
      const int width = op_.heads.width;
      std::fill_n(output, width, 0.0F);
      for (int split = 0; split < splits; ++split) {
        const float factor = share(split) / total;
        const float* values = Rows{part(split).values, padded_width_}[query];
        for (int i = 0; i < width; ++i) {
          output[i] += factor * values[i];
        }
      }
      if (op_.heads.gated) {
        kernels_.scale_by_sigmoids(query_at(context, row, head) + width, width, output);
      }
    }
  }

  const AttentionOp& op_;
  const Kernels& kernels_;
  KvCache& cache_;
  Rotations& rotations_;
  int layer_;
  int query_stride_;  ///< In heads of the input.
  int group_;         ///< Query heads for each KV head.
  int block_rows_;
  int padded_width_;
  std::size_t max_queries_;
  std::size_t partial_floats_;
  std::vector<Block> blocks_;
  ScratchArray<float> parts_;
  ScratchArray<float> whole_;
  ScratchArray<float> queries_;
  ScratchArray<float> scores_;
  ScratchArray<float> lane_totals_;
  ScratchArray<float> expanded_;
};

}  // namespace

std::unique_ptr<Operation> make_attention(const AttentionOp& op, const Settings& settings,
                                          KvCache& cache, int layer, Rotations& rotations) {
  return std::make_unique<AttentionOperation>(op, settings, cache, layer, rotations);
}

}  // namespace kamerton::cpu
