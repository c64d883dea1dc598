#include "backends/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "base/error.h"

namespace kamerton::cpu {
namespace {

/// About this many queries go through a page together.
constexpr int block_queries = 96;
/// The same for Kernels::attend_whole, which pays from sequences of `least_whole_rows`.
constexpr int whole_block_queries = 512;
constexpr int least_whole_rows = 128;
/// This many rows are stored together, while the next are fetched.
constexpr int stored_rows = 16;
/// Fewer pages than this are not worth a task of their own.
constexpr int min_split_pages = 2;

/// Runs in up to three rounds: keys and values are stored; blocks of queries attend, one KV head a
/// task; and if there were too few blocks for the threads, so that each was split over ranges of
/// pages, the parts are merged in order. In decode, a block's split depends on its position alone.
///
/// Under an IndexedMask, a row that sees only some of its sequence is a block by itself. It gathers
/// what it sees into a page of scratch, again and again, so its cost does not grow with the
/// context.
class AttentionOperation final : public Operation {
 public:
  AttentionOperation(const AttentionOp& op, const Settings& settings, KvCache& cache, int layer,
                     Rotations& rotations, int value_width)
      : op_(op),
        kernels_(settings.kernels),
        cache_(cache),
        rotations_(rotations),
        layer_(layer),
        query_stride_(op.heads.gated ? 2 : 1),
        group_(op.heads.queries / op.heads.kv),
        attends_whole_(kernels_.attend_whole != nullptr && op.bidirectional() && op.reach() == 0 &&
                       cache.formats().keys == WeightFormat::f16 &&
                       cache.formats().values == WeightFormat::f16),
        block_rows_(std::max(
            1, (attends_whole_ ? whole_block_queries : block_queries) / std::max(1, group_))),
        value_width_(value_width),
        padded_width_(round_up(value_width, panel_rows)),
        max_queries_(static_cast<std::size_t>(block_rows_) * group_),
        decode_splits_(divide_up(wanted_tasks(settings.plan(true).decode), op.heads.kv)),
        ones_(op.heads.value_epsilon ? op.heads.width : 0, 1) {
    blocks_.reserve(settings.limits.rows / (op.indexed() != nullptr ? 1 : block_rows_) +
                    2 * settings.limits.segments + max_decode_rows);
    const int decode_parts =
        std::min(max_decode_rows, settings.limits.rows) * op.heads.kv * decode_splits_;
    parts_ = shared().add<float>(
        std::max(partial_floats(block_rows_) * 2 * wanted_tasks(settings.most_threads()),
                 partial_floats(1) * decode_parts));
    whole_ = per_thread().add<float>(partial_floats(block_rows_));
    queries_ = per_thread().add<float>(max_queries_ * op.heads.width);
    scores_ = per_thread().add<float>(max_queries_ * page_tokens);
    expanded_ = per_thread().add<float>(static_cast<std::size_t>(page_tokens) *
                                        round_up(op.heads.width, panel_rows));
    transposed_ = per_thread().add<float>(
        attends_whole_ ? transposed_floats(max_queries_, padded_width_) : 0);
    // As in KvCache, with a spare line.
    gathered_ = per_thread().add<std::byte>(
        op.indexed() != nullptr ? cache.head_bytes(layer) + cache_line_bytes : 0);
  }

  void run(const Context& context) override {
    rotations_.update(context);
    list_blocks(context);
    const int units = static_cast<int>(blocks_.size()) * op_.heads.kv;
    // A lone token is stored sooner than other threads could be told about it.
    Context storing = context;
    storing.threads = context.rows == 1 && op_.heads.kv <= 2 ? 1 : context.threads;
    if (op_.stores_keys()) {
      storing.for_each(units, [&](int unit, std::byte* scratch) { store(context, unit, scratch); });
    }
    if (op_.stores_only()) {
      return;
    }

    const int splits = split_blocks(context, units);
    if (splits == 1) {
      context.for_each(units, [&](int unit, std::byte* scratch) {
        attend(context, unit, 0, whole_.in(scratch), scratch);
        merge(context, unit, whole_.in(scratch));
      });
      return;
    }
    const auto parts_of = [&](int unit) {
      const Block& block = block_of(unit);
      return parts_.in(context.shared_scratch) + block.first_part +
             partial_floats(block.rows) * block.splits * kv_head_of(unit);
    };
    context.for_each(units * splits, [&](int task, std::byte* scratch) {
      if (const int unit = task / splits; task % splits < block_of(unit).splits) {
        attend(context, unit, task % splits, parts_of(unit), scratch);
      }
    });
    context.for_each(
        units, [&](int unit, std::byte* /*scratch*/) { merge(context, unit, parts_of(unit)); });
  }

 private:
  /// Consecutive rows of one segment. If one sees ahead in an image, all see to that image's end.
  /// A *unit* is one KV head of one block.
  struct Block {
    const PageId* page_table;
    int first_row;
    int rows;
    int position;
    int ahead;       ///< How many keys after its own a row may see,
    int length;      ///< and where they end for all.
    int first_page;  ///< Of those that any of its rows sees.
    int pages;
    int spans =
        -1;  ///< How many its one row has chosen, if it gathers them. Its pages are then those.
    int splits = 1;
    std::size_t first_part = 0;  ///< Where its partial results start.
  };

  static int wanted_tasks(int threads) { return threads == 1 ? 1 : 2 * threads; }

  /// How many keys the sequence has, or the memory.
  [[nodiscard]] int length_of(const Segment& segment) const {
    return segment.position + (op_.cross() ? 0 : segment.rows);
  }

  /// How many later rows of its image a row of a segment sees.
  [[nodiscard]] int media_ahead(const Batch& batch, const Segment& segment, int row) const {
    return op_.sees_media_both_ways() ? batch.media_rows_after(segment.first_row + row) : 0;
  }

  /// How many keys after its own a row may see, unless it is in an image.
  [[nodiscard]] int ahead_in(const Segment& segment) const {
    if (std::holds_alternative<CausalMask>(op_.mask) || op_.indexed() != nullptr) {
      return 0;
    }
    return op_.reach() > 0 ? op_.reach() : segment.rows;
  }

  [[nodiscard]] int first_page_at(int position) const {
    return op_.lookback() > 0 ? std::max(0, position + 1 - op_.lookback()) / page_tokens : 0;
  }

  /// How many spans a row has chosen, or -1 if it sees every earlier token.
  [[nodiscard]] int chosen_spans(const Context& context, const Segment& segment, int row) const {
    const IndexedMask* mask = op_.indexed();
    if (mask == nullptr) {
      return -1;
    }
    const Rows lists = context.activations[mask->spans];
    const std::span<const float> list(lists[segment.first_row + row], lists.width);
    const auto count = static_cast<int>(
        std::ranges::partition_point(list, [](float span) { return span >= 0; }) - list.begin());
    return count < (segment.position + row + 1) / mask->span_tokens ? count : -1;
  }

  /// Of a block that gathers: its spans' tokens, and then those that fill no span yet.
  [[nodiscard]] int gathered_tokens(const Block& block) const {
    const int span_tokens = op_.indexed()->span_tokens;
    return block.spans * span_tokens + (block.position + 1) % span_tokens;
  }

  /// The first row of the block that ends before `end`.
  [[nodiscard]] int block_start(const Context& context, const Segment& segment, int end) const {
    const auto pages_seen_by = [&](int row) {
      return std::pair(first_page_at(segment.position + row),
                       (segment.position + row) / page_tokens);
    };
    const auto image_end = [&](int row) {
      const int ahead = media_ahead(context.batch, segment, row);
      return ahead > 0 ? row + ahead : 0;
    };
    const auto joins = [&](int row) {
      return chosen_spans(context, segment, row) < 0 && image_end(row) == image_end(end - 1) &&
             (context.batch.phase == Phase::prompt || pages_seen_by(row) == pages_seen_by(end - 1));
    };
    int first = end - 1;
    while (first > std::max(0, end - block_rows_) && joins(first) && joins(first - 1)) {
      --first;
    }
    return first;
  }

  /// Later rows cost more. They come first, so that the tasks left to even things out are small.
  void list_blocks(const Context& context) {
    const Batch& batch = context.batch;
    blocks_.clear();
    for (const Segment& segment : op_.cross() ? batch.memories : batch.segments) {
      for (int end = segment.rows, first = 0; end > 0; end = first) {
        first = block_start(context, segment, end);
        const int position = segment.position + first;
        const int media = media_ahead(batch, segment, first);
        const int ahead = std::max(media, ahead_in(segment));
        const int length = media > 0 ? position + media + 1 : length_of(segment);
        const int seen = std::min(segment.position + end + ahead, length);
        blocks_.push_back({.page_table = segment.page_table(cache_.group()).data(),
                           .first_row = segment.first_row + first,
                           .rows = end - first,
                           .position = position,
                           .ahead = ahead,
                           .length = length,
                           .first_page = first_page_at(position),
                           .pages = divide_up(seen, page_tokens) - first_page_at(position),
                           .spans = chosen_spans(context, segment, first)});
        if (Block& block = blocks_.back(); block.spans >= 0) {
          block.pages = divide_up(gathered_tokens(block), page_tokens);
        }
      }
    }
  }

  // Neighbouring units, which one thread takes, share a KV head and so their pages. Whole sequences
  // share nothing, so there they are a block's heads, whose rows that thread has just written.

  [[nodiscard]] const Block& block_of(int unit) const {
    return blocks_[op_.bidirectional() ? unit / op_.heads.kv : unit % blocks_.size()];
  }
  [[nodiscard]] int kv_head_of(int unit) const {
    return op_.bidirectional() ? unit % op_.heads.kv : unit / static_cast<int>(blocks_.size());
  }

  /// Returns the most splits that a block has.
  int split_blocks(const Context& context, int units) {
    const int wanted = context.batch.phase == Phase::decode
                           ? decode_splits_
                           : divide_up(wanted_tasks(context.threads), units);
    int most = 1;
    for (std::size_t floats = 0; Block & block : blocks_) {
      block.splits = std::max(1, std::min(wanted, block.pages / min_split_pages));
      block.first_part = floats;
      floats += partial_floats(block.rows) * block.splits * op_.heads.kv;
      most = std::max(most, block.splits);
    }
    return most;
  }

  [[nodiscard]] float* head_at(Rows rows, int row, int head) const {
    return rows[row] + static_cast<std::ptrdiff_t>(head) * op_.heads.width;
  }

  /// Asks for the same head a few rows on, or for the next unit's if that is the row's next head.
  /// Rows are too far apart for the hardware to foresee.
  void prefetch_later(const float* head, Rows rows) const {
    const std::ptrdiff_t distance =
        op_.bidirectional() ? op_.heads.width : stored_rows * rows.width;
    for (int index = 0; index < op_.heads.width; index += cache_line_bytes / sizeof(float)) {
      __builtin_prefetch(head + distance + index);
    }
  }

  /// Its gates, if it has any, follow it.
  [[nodiscard]] const float* query_at(const Context& context, int row, int head) const {
    return head_at(context.activations[op_.input], row, head * query_stride_);
  }

  [[nodiscard]] std::size_t partial_floats(std::size_t rows) const {
    return round_up(rows * group_ * (padded_width_ + 2), panel_rows);
  }

  /// `parts` are a unit's.
  [[nodiscard]] PartialAttention partial_at(const Block& block, float* parts, int split) const {
    const std::size_t queries = static_cast<std::size_t>(block.rows) * group_;
    float* values = parts + split * partial_floats(block.rows);
    float* peaks = values + queries * padded_width_;
    return {values, peaks, peaks + queries};
  }

  [[nodiscard]] float scale_at(int position) const {
    const Heads& heads = op_.heads;
    return heads.growth.rate == 0 ? heads.scale
                                  : static_cast<float>(heads.scale * heads.growth.at(position));
  }

  void store(const Context& context, int unit, std::byte* scratch) const {
    const Block& block = block_of(unit);
    const int head = kv_head_of(unit);
    const Rows input = context.activations[op_.input];
    const int key_head = op_.heads.queries * query_stride_ + head;
    const Rows keys{head_at(input, block.first_row, key_head), input.width};
    const Rows values{head_at(input, block.first_row, key_head + op_.heads.kv), input.width};
    for (int first = 0, count = 0; first < block.rows; first += count) {
      const int position = block.position + first;
      count = std::min({block.rows - first, page_tokens - position % page_tokens, stored_rows});
      for (int index = first; index < first + count; ++index) {
        prefetch_later(keys[index], input);
        prefetch_later(values[index], input);
        normalized(kernels_, op_.heads.key_norm, keys[index], keys[index]);
        rotations_.rotate(block.first_row + index, keys[index]);
        if (const std::optional<float> epsilon = op_.heads.value_epsilon) {
          kernels_.normalize(values[index], ones_.data(), *epsilon, op_.heads.width, values[index]);
        }
      }
      cache_.write(kernels_,
                   {layer_, head, block.page_table[position / page_tokens], position % page_tokens},
                   count, {keys[first], input.width}, {values[first], input.width},
                   reinterpret_cast<std::byte*>(expanded_.in(scratch)));
    }
  }

  void attend(const Context& context, int unit, int split, float* parts, std::byte* scratch) const {
    const Block& block = block_of(unit);
    const int kv_head = kv_head_of(unit);
    const Rows queries{queries_.in(scratch), op_.heads.width};
    for (int index = 0; index < block.rows; ++index) {
      const int row = block.first_row + index;
      const float scale = scale_at(block.position + index);
      for (int member = 0; member < group_; ++member) {
        float* head = queries[index * group_ + member];
        const float* source = query_at(context, row, kv_head * group_ + member);
        prefetch_later(source, context.activations[op_.input]);
        kernels_.scale(normalized(kernels_, op_.heads.query_norm, source, head), scale,
                       op_.heads.width, head, /*adds=*/false);
        rotations_.rotate(row, head);
      }
    }
    const AttentionTask task{
        .cache = cache_.view(layer_, kv_head),
        .pages = block.page_table,
        .first_page = block.first_page + block.pages * split / block.splits,
        .end_page = block.first_page + block.pages * (split + 1) / block.splits,
        .queries = queries.first,
        .query_count = block.rows * group_,
        .first_position = block.position,
        .queries_per_position = group_,
        .lookback = op_.lookback(),
        .ahead = block.ahead,
        .length = block.length,
        .value_width = padded_width_,
        .result = partial_at(block, parts, split),
        .scores = scores_.in(scratch),
        .expanded = expanded_.in(scratch),
        .transposed = transposed_.in(scratch)};
    if (attends_whole_ && block.length >= least_whole_rows) {
      kernels_.attend_whole(task);
    } else if (block.spans < 0) {
      kernels_.attend(task);
    } else {
      attend_gathered(context, unit, task, gathered_.in(scratch));
    }
  }

  /// Fills `page` with one of a gathering block's pages, and returns how many tokens that has.
  int gather(const Context& context, int unit, int number, std::byte* page) const {
    const Block& block = block_of(unit);
    const auto [list, span_tokens] = *op_.indexed();
    const int first = number * page_tokens;
    const int count = std::min(gathered_tokens(block) - first, +page_tokens);
    for (int token = 0; token < count; token += span_tokens) {
      const int index = (first + token) / span_tokens;
      const int full = (block.position + 1) / span_tokens;
      const int span = index < block.spans
                           ? static_cast<int>(context.activations[list][block.first_row][index])
                           : full;
      KAMERTON_ASSERT(span < full || index == block.spans);
      const int position = span * span_tokens;
      cache_.gather({layer_, kv_head_of(unit), block.page_table[position / page_tokens],
                     position % page_tokens},
                    std::min(span_tokens, count - token), page, token);
    }
    return count;
  }

  void attend_gathered(const Context& context, int unit, const AttentionTask& whole,
                       std::byte* page) const {
    constexpr PageId only_page = 0;
    AttentionTask task = whole;
    task.cache = cache_.view_of(layer_, page);
    task.pages = &only_page;
    task.first_page = 0;
    task.end_page = 1;
    for (int number = whole.first_page; number < whole.end_page; ++number) {
      task.length = gather(context, unit, number, page);
      task.first_position = task.length - 1;
      task.resumes = number > whole.first_page;
      kernels_.attend(task);
    }
  }

  /// Writes a unit's output from its partial results.
  void merge(const Context& context, int unit, float* parts) const {
    const Block& block = block_of(unit);
    const int first_head = kv_head_of(unit) * group_;
    for (int index = 0; index < block.rows; ++index) {
      for (int member = 0; member < group_; ++member) {
        merge_query(context, block, parts, index * group_ + member, block.first_row + index,
                    first_head + member);
      }
    }
  }

  void merge_query(const Context& context, const Block& block, float* parts, int query, int row,
                   int head) const {
    const int splits = block.splits;
    const auto part = [&](int split) { return partial_at(block, parts, split); };
    float peak = part(0).peaks[query];
    for (int split = 1; split < splits; ++split) {
      peak = std::max(peak, part(split).peaks[query]);
    }
    const auto share = [&](int split) {
      return splits == 1 ? 1 : std::exp(part(split).peaks[query] - peak);
    };
    float total = 0;
    for (int split = 0; split < splits; ++split) {
      total += share(split) * part(split).totals[query];
    }
    if (!op_.heads.sinks.empty()) {
      total += std::exp(op_.heads.sinks[head] - peak);
    }
    if (op_.heads.head_gates) {
      const Rows input = context.activations[op_.input];
      total *= 1 + std::exp(-input[row][input.width - op_.heads.queries + head]);
    }
    float* output = head_at(context.activations[op_.output], row, head);
    prefetch_later(output, context.activations[op_.output]);
    for (int split = 0; split < splits; ++split) {
      const float* values = Rows{part(split).values, padded_width_}[query];
      kernels_.scale(values, share(split) / total, value_width_, output, /*adds=*/split > 0);
    }
    if (op_.heads.gated) {
      kernels_.scale_by_sigmoids(query_at(context, row, head) + op_.heads.width, value_width_,
                                 output);
    }
  }

  const AttentionOp& op_;
  const Kernels& kernels_;
  KvCache& cache_;
  Rotations& rotations_;
  int layer_;
  int query_stride_;    ///< In heads of the input.
  int group_;           ///< Query heads for each KV head.
  bool attends_whole_;  ///< Its long segments take Kernels::attend_whole.
  int block_rows_;
  int value_width_;
  int padded_width_;  ///< That, in whole panels.
  std::size_t max_queries_;
  int decode_splits_;        ///< Enough for one row to occupy the threads.
  std::vector<float> ones_;  ///< The weights of the values' norm.
  std::vector<Block> blocks_;
  ScratchArray<float> parts_;
  ScratchArray<float> whole_;
  ScratchArray<float> queries_;
  ScratchArray<float> scores_;
  ScratchArray<float> expanded_;
  ScratchArray<float> transposed_;
  ScratchArray<std::byte> gathered_;
};

}  // namespace

std::unique_ptr<Operation> make_attention(const AttentionOp& op, const Settings& settings,
                                          KvCache& cache, int layer, Rotations& rotations,
                                          int value_width) {
  return std::make_unique<AttentionOperation>(op, settings, cache, layer, rotations, value_width);
}

}  // namespace kamerton::cpu
