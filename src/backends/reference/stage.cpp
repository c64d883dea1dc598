#include "backends/reference/stage.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "backends/reference/attention.h"
#include "backends/reference/experts.h"
#include "backends/reference/linear.h"
#include "backends/reference/recurrent.h"
#include "backends/reference/select.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/overloaded.h"
#include "base/parallel_for.h"

namespace kamerton::reference {
namespace {

/// Holds a batch to the rules of program/batch.h, which faster back ends take on trust.
void check_batch(const Batch& batch, const StageLimits& limits) {
  KAMERTON_ASSERT(batch.rows() <= limits.rows);
  KAMERTON_ASSERT(std::ssize(batch.segments) <= limits.segments);
  KAMERTON_ASSERT(std::ssize(batch.outputs) <= limits.outputs);
  int next_row = 0;
  for (const Segment& segment : batch.segments) {
    KAMERTON_ASSERT(segment.first_row == next_row && segment.rows > 0);
    KAMERTON_ASSERT(segment.position >= 0 && segment.position + segment.rows <= limits.context);
    next_row += segment.rows;
  }
  int previous_row = -1;
  std::ptrdiff_t adjustments = 0;
  for (const OutputRequest& output : batch.outputs) {
    KAMERTON_ASSERT(previous_row < output.row && output.row < batch.rows());
    previous_row = output.row;
    adjustments += std::ssize(output.selection.adjustments);
  }
  KAMERTON_ASSERT(adjustments <= limits.adjustments);
  previous_row = -1;
  for (const auto& [row, state] : batch.snapshots) {
    KAMERTON_ASSERT(previous_row < row && row < batch.rows());
    KAMERTON_ASSERT(std::ranges::count(batch.snapshots, state, &Snapshot::state) == 1 &&
                    std::ranges::count(batch.segments, state, &Segment::state) == 0);
    previous_row = row;
  }
}

void check_memories(const Batch& batch, const StageLimits& limits) {
  KAMERTON_ASSERT(batch.memories.size() <= batch.segments.size());
  int next_row = 0;
  for (const Segment& memory : batch.memories) {
    KAMERTON_ASSERT(memory.first_row == next_row && memory.rows > 0);
    KAMERTON_ASSERT(memory.position > 0 && memory.position <= limits.context);
    next_row += memory.rows;
  }
  KAMERTON_ASSERT(next_row == batch.rows());
}

void check_pages(const Segment& segment, int tokens, const StageLimits& limits) {
  const int needed = divide_up(tokens, page_tokens);
  KAMERTON_ASSERT(std::ssize(segment.pages) >= needed);
  for (const PageId page : segment.pages.first(needed)) {
    KAMERTON_ASSERT(page >= 0 && page < limits.pages);
  }
}

class ReferenceStage final : public Stage {
 public:
  ReferenceStage(const Program& program, OpRange ops, const StageOptions& options, int threads)
      : Stage(ops),
        program_(program),
        options_(options),
        limits_(options.limits),
        formats_(options.cache),
        threads_(threads),
        page_bytes_(portable_page_bytes(program, ops, options)),
        pages_(page_bytes_ * limits_.pages),
        state_floats_(portable_state_bytes(program, ops, options) / sizeof(float)),
        states_(state_floats_ * limits_.states),
        candidates_(limits_.outputs) {
    for (const Activation& activation : program.activations) {
      activations_.emplace_back(static_cast<std::size_t>(activation.width) *
                                activation_rows(activation, limits_));
    }
  }

  void write(ActivationId activation, std::span<const float> rows) override {
    KAMERTON_ASSERT(rows.size() <= activations_.at(activation).size());
    std::ranges::copy(rows, activations_[activation].begin());
  }

  void read(ActivationId activation, std::span<float> rows) override {
    KAMERTON_ASSERT(rows.size() <= activations_.at(activation).size());
    std::ranges::copy(std::span(activations_[activation]).first(rows.size()), rows.begin());
  }

  std::span<const Prediction> run(const Batch& batch, OpRange part) override {
    std::vector<double> unwanted(part.end - part.begin);
    return profile(batch, part, unwanted);
  }

  std::span<const Prediction> profile(const Batch& batch, OpRange part,
                                      std::span<double> seconds) override {
    using Clock = std::chrono::steady_clock;
    KAMERTON_ASSERT(ops().begin <= part.begin && part.end <= ops().end);
    KAMERTON_ASSERT(std::ssize(seconds) >= part.end - part.begin);
    check_batch(batch, limits_);
    predictions_.clear();
    for (const int index : present_ops(part, options_)) {
      const Clock::time_point start = Clock::now();
      run_op(index, batch);
      seconds[index - part.begin] += std::chrono::duration<double>(Clock::now() - start).count();
    }
    return predictions_;
  }

  void copy_page(PageId from, PageId to) override {
    if (from != to) {
      import_page(to, page_at(from));
    }
  }

  void export_page(PageId page, std::span<std::byte> bytes) override {
    KAMERTON_ASSERT(bytes.size() == page_bytes_);
    std::ranges::copy(page_at(page), bytes.begin());
  }

  void import_page(PageId page, std::span<const std::byte> bytes) override {
    KAMERTON_ASSERT(bytes.size() == page_bytes_);
    std::ranges::copy(bytes, page_at(page).begin());
  }

  void copy_state(StateId from, StateId to) override {
    if (from != to) {
      import_state(to, std::as_bytes(state_at(from)));
    }
  }

  void export_state(StateId state, std::span<std::byte> bytes) override {
    KAMERTON_ASSERT(bytes.size() == state_floats_ * sizeof(float));
    std::ranges::copy(std::as_bytes(state_at(state)), bytes.begin());
  }

  void import_state(StateId state, std::span<const std::byte> bytes) override {
    KAMERTON_ASSERT(bytes.size() == state_floats_ * sizeof(float));
    std::ranges::copy(bytes, std::as_writable_bytes(state_at(state)).begin());
  }

 private:
  void run_op(int index, const Batch& batch) {
    const std::size_t count = program_.runs_on_outputs(index) ? batch.outputs.size() : batch.rows();
    const auto rows = [&](ActivationId id) {
      const int width = program_.activations[id].width;
      return Rows{std::span(activations_[id]).first(count * width), width};
    };
    std::visit(
        Overloaded{
            [&](const EmbedOp& op) { embed(op, batch, rows(op.output)); },
            [&](const UnfoldOp& op) { unfold(op, batch, rows(op.input), rows(op.output)); },
            [&](const LinearOp& op) { linear(op, rows(op.input), rows(op.output), threads_); },
            [&](const AttentionOp& op) {
              const bool stores = op.role == AttentionRole::store;
              run_attention(index, op, batch, rows(op.input), stores ? Rows() : rows(op.output));
            },
            [&](const KeepOutputsOp& op) {
              for (const ActivationId id : op.activations) {
                keep_outputs(batch, rows(id));
              }
            },
            [&](const SelectOp& op) { run_select(op, batch, rows(op.logits)); },
            [&](const NormOp& op) { norm(op, rows(op.input), rows(op.output)); },
            [&](const RouteOp& op) { route(op, rows(op.input), rows(op.output), threads_); },
            [&](const ExpertsOp& op) {
              const auto shared = op.shared ? std::optional(rows(*op.shared)) : std::nullopt;
              experts(op, rows(op.residual), rows(op.route), shared, threads_);
            },
            [&](const auto& op) {
              run_recurrent(index, op, batch, rows(op.input), rows(op.output));
            },
        },
        program_.ops[index]);
  }

  void run_attention(int index, const AttentionOp& op, const Batch& batch, Rows input,
                     Rows output) {
    const bool cross = op.role == AttentionRole::cross;
    if (cross) {
      check_memories(batch, limits_);
    }
    const std::span<const Segment> segments = cross ? batch.memories : batch.segments;
    for (const Segment& segment : segments) {
      check_pages(segment, segment.position + (cross ? 0 : segment.rows), limits_);
    }
    const std::size_t offset =
        portable_page_bytes(program_, {ops().begin, cache_owner(index, op)}, options_);
    const std::size_t key_bytes =
        packed_bytes(formats_.keys, op.head_width) * op.kv_heads * page_tokens;
    const CacheView keys{pages_, page_bytes_, offset, formats_.keys};
    const CacheView values{pages_, page_bytes_, offset + key_bytes, formats_.values};
    attention(op, segments, input, output, keys, values, threads_);
  }

  /// The first op of the stage that uses the cache of op `index`.
  [[nodiscard]] int cache_owner(int index, const AttentionOp& op) const {
    for (const int earlier : present_ops({ops().begin, index}, options_)) {
      const auto* other = std::get_if<AttentionOp>(&program_.ops[earlier]);
      if (other != nullptr && op.shared_cache && other->shared_cache == op.shared_cache) {
        return earlier;
      }
    }
    return index;
  }

  template <typename Recurrent>
  void run_recurrent(int index, const Recurrent& op, const Batch& batch, Rows input, Rows output) {
    const auto floats = [&](OpRange range) {
      return portable_state_bytes(program_, range, options_) / sizeof(float);
    };
    const auto part_of = [&](StateId state) {
      return state_at(state).subspan(floats({ops().begin, index}), floats({index, index + 1}));
    };
    for (const Segment& segment : batch.segments) {
      KAMERTON_ASSERT(std::ranges::count(batch.segments, segment.state, &Segment::state) == 1);
      const std::span<float> state = part_of(segment.state);
      if (segment.position == 0) {
        std::ranges::fill(state, 0);
      }
      int next = segment.first_row;
      const auto advance_to = [&](int end) {
        const auto part = [&](Rows rows) {
          const std::size_t width = rows.width;
          return Rows{rows.values.subspan(next * width, (end - next) * width), rows.width};
        };
        if (next < end) {
          advance(op, part(input), part(output), state, threads_);
        }
        next = end;
      };
      const int end = segment.first_row + segment.rows;
      for (const Snapshot& snapshot : batch.snapshots) {
        if (snapshot.row >= next && snapshot.row < end) {
          advance_to(snapshot.row + 1);
          std::ranges::copy(state, part_of(snapshot.state).begin());
        }
      }
      advance_to(end);
    }
  }

  /// Rows only move towards the front, so none is overwritten before its turn.
  static void keep_outputs(const Batch& batch, Rows rows) {
    for (int kept = 0; kept < std::ssize(batch.outputs); ++kept) {
      if (const int row = batch.outputs[kept].row; row != kept) {
        std::ranges::copy(rows[row], rows[kept].begin());
      }
    }
  }

  void run_select(const SelectOp& op, const Batch& batch, Rows logits) {
    predictions_.resize(logits.count());
    parallel_for(logits.count(), threads_, [&](int row) {
      apply_soft_cap(op.soft_cap, logits[row]);
      predictions_[row] = select(batch.outputs[row].selection, logits[row], candidates_[row]);
    });
  }

  std::span<std::byte> page_at(PageId page) {
    KAMERTON_ASSERT(page >= 0 && page < limits_.pages);
    return std::span(pages_).subspan(page * page_bytes_, page_bytes_);
  }

  std::span<float> state_at(StateId state) {
    KAMERTON_ASSERT(state >= 0 && (state < limits_.states || state_floats_ == 0));
    return std::span(states_).subspan(state * state_floats_, state_floats_);
  }

  const Program& program_;
  StageOptions options_;
  StageLimits limits_;
  CacheFormats formats_;
  int threads_;
  std::size_t page_bytes_;
  std::vector<std::byte> pages_;  ///< In the device-neutral layout.
  std::size_t state_floats_;
  std::vector<float> states_;  ///< In the device-neutral layout.
  std::vector<std::vector<float>> activations_;
  std::vector<std::array<Candidate, max_candidates>> candidates_;
  std::vector<Prediction> predictions_;
};

}  // namespace

std::unique_ptr<Stage> make_stage(const Program& program, OpRange ops, const StageOptions& options,
                                  int threads) {
  return std::make_unique<ReferenceStage>(program, ops, options, threads);
}

}  // namespace kamerton::reference
