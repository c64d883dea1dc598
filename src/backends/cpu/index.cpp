#include "backends/cpu/index.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>

namespace kamerton::cpu {
namespace {

/// Writes the numbers of the best `chosen.size()` scores in ascending order, the earlier winning a
/// tie. `sorted` is scratch as long as the scores.
void choose_best(std::span<const float> scores, float* sorted, std::span<float> chosen) {
  float* last = sorted + chosen.size() - 1;
  std::nth_element(sorted, last, std::ranges::copy(scores, sorted).out, std::greater());
  const float threshold = *last;
  auto ties = std::count(sorted, last + 1, threshold);
  auto next = chosen.begin();
  for (std::size_t span = 0; span < scores.size(); ++span) {
    if (scores[span] > threshold || (scores[span] == threshold && ties-- > 0)) {
      *next++ = static_cast<float>(span);
    }
  }
}

/// First the keys are stored, a span a task. Then waves of rows take two rounds each: blocks of
/// rows score ranges of spans, and each row chooses. A row with room for all its spans scores none.
class IndexOperation final : public Operation {
 public:
  IndexOperation(const IndexOp& op, const Settings& settings, KvCache& cache, int layer,
                 Rotations& rotations)
      : op_(op),
        kernels_(settings.kernels),
        cache_(cache),
        layer_(layer),
        rotations_(rotations),
        most_spans_(round_up(settings.limits.context / op.span_tokens, span_block)) {
    const std::size_t width = round_up(op.width(), panel_rows);
    const std::size_t queries = static_cast<std::size_t>(block_rows) * op.heads;
    blocks_.reserve(wave_rows);
    scores_ = shared().add<float>(std::size_t{1} * std::min(settings.limits.rows, +wave_rows) *
                                  most_spans_);
    earlier_ = per_thread().add<float>(width);
    queries_ = per_thread().add<float>(queries * width);
    products_ = per_thread().add<float>(queries * span_block);
    expanded_ = per_thread().add<float>(width * span_block);
    sorted_ = per_thread().add<float>(most_spans_);
  }

  void run(const Context& context) override {
    rotations_.update(context);
    with_threads_for(context, op_.width()).for_each(context.rows, [&](int row, std::byte* scratch) {
      store_span(context, row, earlier_.in(scratch));
    });
    for (int first = 0; first < context.rows; first += wave_rows) {
      const int rows = std::min(context.rows - first, +wave_rows);
      const Rows scores{scores_.in(context.shared_scratch), most_spans_};
      const int ranges = divide_up(list_blocks(context.batch, first, first + rows), range_spans);
      context.for_each(static_cast<int>(blocks_.size()) * ranges,
                       [&](int task, std::byte* scratch) {
                         const Block& block = blocks_[task / ranges];
                         score(context, block, task % ranges * range_spans,
                               scores[block.first_row - first], scratch);
                       });
      context.for_each(rows, [&](int index, std::byte* scratch) {
        choose(context, first + index, scores[index], sorted_.in(scratch));
      });
    }
  }

 private:
  static constexpr int wave_rows = 96;
  static constexpr int block_rows = 12;
  static constexpr int range_spans = 8 * span_block;

  /// Consecutive rows of one segment.
  struct Block {
    const Segment* segment;
    int first_row;
    int rows;
    int spans;  ///< Of its last row.
  };

  [[nodiscard]] int full_spans(const Segment& segment, int row) const {
    return (segment.position + row - segment.first_row + 1) / op_.span_tokens;
  }

  [[nodiscard]] float* head_of(const Context& context, int row, int head) const {
    return Rows{context.activations[op_.input][row], op_.width()}[head];
  }

  /// If a row is the last that its span has in the batch, stores that span's rows.
  void store_span(const Context& context, int last_row, float* earlier) const {
    const Segment& segment = context.batch.segment_of(last_row);
    const int last = segment.position + last_row - segment.first_row;
    const bool full = (last + 1) % op_.span_tokens == 0;
    if (!full && last + 1 < segment.position + segment.rows) {
      return;
    }
    const int first = last - last % op_.span_tokens;
    const auto slot = [&](int position) { return KvCache::slot_of(layer_, segment, position); };
    const auto key = [&](int position) {
      return std::span(head_of(context, last_row + position - last, op_.heads), op_.width());
    };
    for (int position = std::max(first, segment.position); position < last; ++position) {
      cache_.write_row(kernels_, slot(position), key(position));
    }
    if (full) {
      float* mean = key(last).data();
      const float share = 1 / static_cast<float>(op_.span_tokens);
      kernels_.scale(mean, share, op_.width(), mean, /*adds=*/false);
      for (int position = first; position < last; ++position) {
        cache_.read_row(slot(position), std::span(earlier, op_.width()));
        kernels_.scale(earlier, share, op_.width(), mean, /*adds=*/true);
      }
      kernels_.normalize(mean, op_.key_norm.weight.data(), op_.key_norm.epsilon, op_.width(), mean);
      const Place place =
          op_.rope.axes.empty() ? Place{first} : context.batch.place_of_span(last_row, first);
      rotations_.rotate_at(place, mean, earlier);
    }
    cache_.write_row(kernels_, slot(last), key(last));
  }

  /// Lists those of the rows [first, end) that need scores. Returns the most spans that any has.
  int list_blocks(const Batch& batch, int first, int end) {
    blocks_.clear();
    int most = 0;
    for (int row = first; row < end;) {
      const Segment& segment = batch.segment_of(row);
      const int past = std::min({row + block_rows, segment.first_row + segment.rows, end});
      if (const int spans = full_spans(segment, past - 1); spans > op_.budget) {
        blocks_.push_back({&segment, row, past - row, spans});
        most = std::max(most, spans);
      }
      row = past;
    }
    return most;
  }

  void score(const Context& context, const Block& block, int first_span, float* scores,
             std::byte* scratch) const {
    if (first_span >= block.spans) {
      return;
    }
    const Rows queries{queries_.in(scratch), op_.width()};
    for (int query = 0; query < block.rows * op_.heads; ++query) {
      const int row = block.first_row + query / op_.heads;
      kernels_.normalize(head_of(context, row, query % op_.heads), op_.query_norm.weight.data(),
                         op_.query_norm.epsilon, op_.width(), queries[query]);
      rotations_.rotate(row, queries[query]);
    }
    kernels_.score_spans({.cache = cache_.view(layer_, 0),
                          .pages = block.segment->pages.data(),
                          .span_tokens = op_.span_tokens,
                          .first_span = first_span,
                          .end_span = std::min(first_span + range_spans, block.spans),
                          .queries = queries.first,
                          .rows = block.rows,
                          .heads = op_.heads,
                          .scores = scores,
                          .score_stride = static_cast<std::size_t>(most_spans_),
                          .products = products_.in(scratch),
                          .expanded = expanded_.in(scratch)});
  }

  void choose(const Context& context, int row, const float* scores, float* sorted) const {
    const int spans = full_spans(context.batch.segment_of(row), row);
    const std::span chosen(context.activations[op_.output][row], op_.budget);
    if (spans > op_.budget) {
      choose_best(std::span(scores, spans), sorted, chosen);
    } else {
      std::iota(chosen.begin(), chosen.begin() + spans, 0.0F);
      std::ranges::fill(chosen.subspan(spans), -1.0F);
    }
  }

  const IndexOp& op_;
  const Kernels& kernels_;
  KvCache& cache_;
  int layer_;
  Rotations& rotations_;
  int most_spans_;
  std::vector<Block> blocks_;
  ScratchArray<float> scores_;  ///< [row of the wave][most_spans_]
  ScratchArray<float> earlier_;
  ScratchArray<float> queries_;
  ScratchArray<float> products_;
  ScratchArray<float> expanded_;
  ScratchArray<float> sorted_;
};

}  // namespace

std::unique_ptr<Operation> make_index(const IndexOp& op, const Settings& settings, KvCache& cache,
                                      int layer, Rotations& rotations) {
  return std::make_unique<IndexOperation>(op, settings, cache, layer, rotations);
}

}  // namespace kamerton::cpu
