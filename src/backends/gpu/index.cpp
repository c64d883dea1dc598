// The Index op: kernels/index.cl caches and scores spans, and kernels/spans.cl chooses among them.

#include <algorithm>
#include <array>
#include <utility>

#include "backends/gpu/attention.h"

namespace kamerton::gpu {
namespace {

/// The query heads that a work-group holds, and the rows of a prompt that it scores together.
constexpr int held_heads = 4;
constexpr int scored_rows = 4;
/// A batch whose ranks would take more than this is scored in rounds of fewer rows.
constexpr std::size_t round_bytes = std::size_t{64} << 20U;

/// The op's queries and cache, as the kernels for heads know them.
AttentionOp as_attention(const IndexOp& op) {
  return {.heads = {.queries = op.heads,
                    .kv = 1,
                    .width = op.width(),
                    .query_norm = op.query_norm,
                    .key_norm = op.key_norm,
                    .rope = op.rope},
          .cache = {.borrowed = true},
          .mask = IndexedMask{.span_tokens = op.span_tokens}};
}

Recipe scoring_recipe(const Resources& resources, const IndexOp& op, int rows) {
  Recipe recipe = heads_recipe(resources, as_attention(op), op.width(), held_heads, {"index.cl"});
  recipe.macros["ROWS"] = rows;
  return recipe;
}

/// The ranks that one work-group chooses among. Each level of the tournament at least halves them.
int part_ranks_for(const IndexOp& op) {
  return std::max(32 * group_lanes, round_up(2 * op.budget, int{group_lanes}));
}

/// The ranks that each row has room for, at even and at odd levels of the tournament.
std::array<int, 2> strides_for(const IndexOp& op, const StageLimits& limits) {
  const int spans = std::max(1, limits.context / op.span_tokens);
  return {spans, divide_up(spans, part_ranks_for(op)) * op.budget};
}

int round_rows_for(int stride, int most_rows) {
  const auto fitting = static_cast<int>(round_bytes / sizeof(std::uint64_t) / stride);
  return std::min(most_rows, std::max(fitting, max_decode_rows));
}

class Index final : public Operation {
 public:
  Index(const Workshop& shop, const IndexOp& op)
      : shape_(shape_of(as_attention(op))),
        span_tokens_(op.span_tokens),
        part_ranks_(part_ranks_for(op)),
        strides_(strides_for(op, shop.resources.limits())),
        round_rows_(round_rows_for(strides_[0], shop.most_rows)),
        prepare_(shop.resources.kernel(scoring_recipe(shop.resources, op, 1), "prepare_index")),
        close_(shop.resources.kernel(scoring_recipe(shop.resources, op, 1), "close_spans")),
        score_lone_(shop.resources.kernel(scoring_recipe(shop.resources, op, 1), "score_spans")),
        score_prompt_(
            shop.resources.kernel(scoring_recipe(shop.resources, op, scored_rows), "score_spans")),
        select_(
            shop.resources.kernel({{"spans.cl"}, {{"PART_RANKS", part_ranks_}}}, "select_spans")),
        input_(shop.resources.activation(op.input)),
        output_(shop.resources.activation(op.output)),
        keys_(*shop.cache.front().buffer),
        query_norm_(shop.resources.upload(op.query_norm.weight)),
        key_norm_(shop.resources.upload(op.key_norm.weight)),
        frequencies_(shop.resources.upload(frequencies_and_axes(op.rope))),
        ranks_{&for_each_row(shop, Scratch::results, strides_[0]),
               &for_each_row(shop, Scratch::hidden, strides_[1])} {
    shape_.input_width = shop.resources.width(op.input);
    shape_.budget = op.budget;
  }

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    int spans = 0;
    bool closes = false;
    for (const Segment& segment : batch.host.segments) {
      const int full = (segment.position + segment.rows) / span_tokens_;
      spans = std::max(spans, full);
      closes = closes || full > segment.position / span_tokens_;
    }
    queue.launch(prepare_, {divide_up(shape_.heads, held_heads), rows}, input_, keys_, batch.buffer,
                 shape_, query_norm_, key_norm_, frequencies_);
    if (closes) {
      queue.launch(close_, {rows}, input_, keys_, batch.buffer, shape_, key_norm_, frequencies_);
    }
    for (int first = 0; first < rows; first += round_rows_) {
      const IndexRound round{first, std::min(rows, first + round_rows_), strides_[0]};
      if (spans > shape_.budget) {
        score(queue, batch, round, spans);
      }
      select(queue, batch, round, spans);
    }
  }

 private:
  [[nodiscard]] const Buffer& for_each_row(const Workshop& shop, Scratch which, int ranks) const {
    return shop.resources.scratch(which, sizeof(std::uint64_t) * ranks * round_rows_);
  }

  void score(Queue& queue, const DeviceBatch& batch, const IndexRound& round, int spans) const {
    for (const auto& [kernel, run] : {std::pair(&score_lone_, batch.packed.single_rows()),
                                      std::pair(&score_prompt_, batch.packed.prompts())}) {
      if (run.count > 0) {
        const int tiles = divide_up(std::min(run.most_rows, round_rows_), scored_rows);
        queue.launch(*kernel, {groups_for(spans), tiles, run.count}, input_, keys_, *ranks_[0],
                     batch.buffer, shape_, run.first, round);
      }
    }
  }

  /// The longest row has `spans`. Shorter ones pass through the same levels.
  void select(Queue& queue, const DeviceBatch& batch, IndexRound round, int spans) const {
    int parts = std::max(1, divide_up(spans, part_ranks_));
    for (int level = 0;; ++level) {
      const int own = level % 2;
      round.stride = strides_.at(own);
      queue.launch(select_, {parts, round.end_row - round.first_row}, *ranks_.at(own),
                   parts > 1 ? *ranks_.at(1 - own) : none_, output_, batch.buffer, round,
                   strides_.at(1 - own), span_tokens_, shape_.budget, level);
      if (parts == 1) {
        return;
      }
      parts = divide_up(parts * shape_.budget, part_ranks_);
    }
  }

  AttentionShape shape_;
  int span_tokens_;
  int part_ranks_;
  std::array<int, 2> strides_;
  int round_rows_;
  Kernel prepare_;
  Kernel close_;
  Kernel score_lone_;
  Kernel score_prompt_;
  Kernel select_;
  Buffer none_;
  const Buffer& input_;
  const Buffer& output_;
  const Buffer& keys_;
  const Buffer& query_norm_;
  const Buffer& key_norm_;
  const Buffer& frequencies_;
  std::array<const Buffer*, 2> ranks_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const IndexOp& op) {
  return std::make_unique<Index>(shop, op);
}

}  // namespace kamerton::gpu
