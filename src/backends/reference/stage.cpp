#include "backends/reference/stage.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <map>

#include "backends/reference/attention.h"
#include "backends/reference/block_conv.h"
#include "backends/reference/conformer.h"
#include "backends/reference/experts.h"
#include "backends/reference/linear.h"
#include "backends/reference/media.h"
#include "backends/reference/recurrent.h"
#include "backends/reference/rows.h"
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
    KAMERTON_ASSERT(limits.drafts || !batch.is_tentative(segment));
    KAMERTON_ASSERT(segment.adapter_scales.empty() ||
                    std::ssize(segment.adapter_scales) == limits.adapters);
    next_row += segment.rows;
  }
  KAMERTON_ASSERT(
      batch.phase == Phase::prompt ||
      (next_row <= max_decode_rows && batch.memories.empty() && batch.snapshots.empty()));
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

void check_media(const Batch& batch) {
  KAMERTON_ASSERT(batch.places.empty() || std::ssize(batch.places) == batch.rows());
  KAMERTON_ASSERT(batch.span_shifts.empty() || std::ssize(batch.span_shifts) == batch.rows());
  for (int next_row = 0; const auto& [first_row, rows] : batch.media) {
    KAMERTON_ASSERT(first_row >= next_row && rows > 0);
    KAMERTON_ASSERT(batch.phase == Phase::prompt || rows == 1);
    next_row = first_row + rows;
    const Segment& segment = batch.segment_of(first_row);
    KAMERTON_ASSERT(next_row <= segment.first_row + segment.rows);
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

/// Checks the pages of the positions [begin, end).
void check_pages(std::span<const PageId> pages, int begin, int end, int limit) {
  const int needed = divide_up(end, page_tokens);
  KAMERTON_ASSERT(std::ssize(pages) >= needed);
  for (const PageId page : pages.first(needed).subspan(begin / page_tokens)) {
    KAMERTON_ASSERT(page >= 0 && page < limit);
  }
}

class ReferenceStage final : public Stage {
 public:
  ReferenceStage(const Program& program, OpRange ops, const StageOptions& options, int threads)
      : Stage(ops),
        program_(program),
        options_(options),
        limits_(options.limits),
        threads_(threads),
        layout_(stage_layout(program, ops, options)),
        candidates_(limits_.outputs) {
    for (const CacheLayout::Part& part : layout_.parts()) {
      slots_.emplace_back(divide_up(part.bytes * limits_.slots(part.group), sizeof(float)));
    }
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

  void submit(const Batch& batch, OpRange part) override {
    std::vector<double> unwanted(part.end - part.begin);
    profile(batch, part, unwanted);
  }

  std::span<const Prediction> wait() override { return predictions_; }

  void accept(const Segment& kept) override {
    for (const auto& [index, saved] : tentative_inputs_) {
      for (const auto& [id, rows] : saved.activations) {
        std::ranges::copy(rows, activations_[id].begin());
      }
      run_op(index, {.tokens = saved.tokens, .segments = {&kept, 1}});
    }
  }

  std::span<const Prediction> profile(const Batch& batch, OpRange part,
                                      std::span<double> seconds) override {
    using Clock = std::chrono::steady_clock;
    KAMERTON_ASSERT(ops().begin <= part.begin && part.end <= ops().end);
    KAMERTON_ASSERT(std::ssize(seconds) >= part.end - part.begin);
    check_batch(batch, limits_);
    check_media(batch);
    predictions_.clear();
    for (const int index : present_ops(part, options_)) {
      const Clock::time_point start = Clock::now();
      run_op(index, batch);
      seconds[index - part.begin] += std::chrono::duration<double>(Clock::now() - start).count();
    }
    return predictions_;
  }

  void copy_slots(CacheGroup group, std::span<const SlotCopy> copies) override {
    for (const SlotCopy copy : copies) {
      KAMERTON_ASSERT(std::ranges::count(copies, copy.to, &SlotCopy::from) == 0);
      for_each_part(group, [&](int part) {
        std::ranges::copy(bytes_of(part, copy.from), bytes_of(part, copy.to).begin());
      });
    }
  }

  void export_slot(CacheSlot slot, std::span<std::byte> bytes) override {
    KAMERTON_ASSERT(bytes.size() == layout_.slot_bytes(slot.group));
    for_each_part(slot.group, [&](int part) {
      std::ranges::copy(bytes_of(part, slot.id), &bytes[layout_.parts()[part].offset]);
    });
  }

  void import_slot(CacheSlot slot, std::span<const std::byte> bytes) override {
    KAMERTON_ASSERT(bytes.size() == layout_.slot_bytes(slot.group));
    for_each_part(slot.group, [&](int part) {
      const std::span<std::byte> own = bytes_of(part, slot.id);
      std::ranges::copy(bytes.subspan(layout_.parts()[part].offset, own.size()), own.begin());
    });
  }

 private:
  /// What a recurrent op read in a batch with a tentative segment.
  struct Inputs {
    std::vector<Token> tokens;
    std::map<ActivationId, std::vector<float>> activations;
  };

  void run_op(int index, const Batch& batch) {
    KAMERTON_ASSERT(batch.phase == Phase::decode || !traits_of(program_.ops[index]).blocks);
    const bool on_outputs = program_.runs_on_outputs(index);
    const Operands rows = [&](ActivationId id) {
      const Activation& own = program_.activations[id];
      const std::size_t count =
          on_outputs || own.outputs_only ? batch.outputs.size() : batch.rows();
      return Rows{std::span(activations_[id]).first(count * own.width), own.width};
    };
    std::visit(
        Overloaded{
            [&](const EmbedOp& op) { embed(op, batch, rows(op.output)); },
            [&](const UnfoldOp& op) { unfold(op, batch, rows(op.input), rows(op.output)); },
            [&](const LinearOp& op) {
              linear(op, batch, on_outputs, rows(op.input),
                     op.factors ? rows(op.factors->activation) : Rows(), rows(op.output), threads_);
            },
            [&](const AttentionOp& op) { run_attention(index, op, batch, rows); },
            [&](const LatentAttentionOp& op) {
              for (const Segment& segment : batch.segments) {
                latent_attention(op, segment, rows, keys_of(index, segment), threads_);
              }
            },
            [&](const IndexOp& op) {
              for (const Segment& segment : batch.segments) {
                choose_spans(op, batch, segment, rows, keys_of(index, segment), threads_);
              }
            },
            [&](const KeepOutputsOp& op) {
              for (const ActivationId id : op.activations) {
                keep_outputs(batch, rows(id));
              }
            },
            [&](const SelectOp& op) { run_select(op, batch, rows(op.logits)); },
            [&](const NormOp& op) { norm(op, rows(op.input), rows(op.output)); },
            [&](const HadamardOp& op) { hadamard(op, rows(op.input), rows(op.output)); },
            [&](const MixOp& op) { mix(rows(op.input), rows(op.gates), rows(op.output)); },
            [&](const SpreadOp& op) { spread(op, rows); },
            [&](const SpliceOp& op) {
              splice(op, batch, rows(op.source.activation), rows(op.output));
            },
            [&](const GatherOp& op) { gather(op, rows(op.taps), rows(op.output)); },
            [&](const FoldOp& op) { fold(op, rows(op.input), rows(op.output)); },
            [&](const PointwiseOp& op) {
              pointwise(op, rows(op.input.activation), rows(op.output.activation));
            },
            [&](const SubsampleOp& op) {
              subsample(op, rows(op.input), rows(op.output), threads_);
            },
            [&](const RelativeAttentionOp& op) { relative_attention(op, batch, rows, threads_); },
            [&](const GluConvOp& op) { glu_conv(op, batch, rows(op.input), rows(op.output)); },
            [&](const RouteOp& op) { route(op, rows(op.input), rows(op.output), threads_); },
            [&](const ExpertsOp& op) {
              const auto shared = op.shared ? std::optional(rows(*op.shared)) : std::nullopt;
              experts(op, rows(op.residual), rows(op.route), shared,
                      rows(op.output.value_or(op.residual)), threads_);
            },
            [&](const BlockConvOp& op) {
              block_conv(op, batch, rows(op.input), rows(op.corrections), rows(op.output));
            },
            [&](const auto& op) { run_recurrent(index, op, batch, rows); },
        },
        program_.ops[index]);
  }

  CacheView keys_of(int index) {
    const CacheLayout::Part& part = layout_.parts()[layout_.part_of(index)];
    const auto pages = std::as_writable_bytes(std::span(slots_[layout_.part_of(index)]));
    return {part.group, pages, part.bytes, 0, layout_.formats().keys};
  }

  /// The same for an op that reads all of a segment's pages.
  CacheView keys_of(int index, const Segment& segment) {
    check_pages(segment.pages, 0, segment.position + segment.rows, limits_.pages);
    return keys_of(index);
  }

  void run_attention(int index, const AttentionOp& op, const Batch& batch, const Operands& rows) {
    if (op.cross()) {
      check_memories(batch, limits_);
    }
    const CacheLayout::Part& part = layout_.parts()[layout_.part_of(index)];
    const std::span<const Segment> segments = op.cross() ? batch.memories : batch.segments;
    for (const Segment& segment : segments) {
      check_pages(segment.page_table(part.group), oldest_seen(op, segment.position),
                  segment.position + (op.cross() ? 0 : segment.rows), limits_.slots(part.group));
    }
    CacheView values = keys_of(index);
    values.offset = part.all_key_bytes();
    values.format = layout_.formats().values;
    attention(op, batch, rows, keys_of(index), values, threads_);
  }

  void save_inputs(int index, const Batch& batch, const Operands& rows) {
    Inputs& saved = tentative_inputs_[index];
    saved.tokens.assign(batch.tokens.begin(), batch.tokens.end());
    for (const ActivationId id : traits_of(program_.ops[index]).reads) {
      saved.activations[id].assign(rows(id).values.begin(), rows(id).values.end());
    }
  }

  template <typename Recurrent>
  void run_recurrent(int index, const Recurrent& op, const Batch& batch, const Operands& rows) {
    const auto part_of = [&](StateId state) {
      const std::span<std::byte> bytes = bytes_of(layout_.part_of(index), state);
      return std::span(reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float));
    };
    const auto* carry = std::get_if<CarryOp>(&program_.ops[index]);
    const bool only_recalls = carry != nullptr && !carry->input;
    if (!only_recalls && std::ranges::any_of(batch.segments, [&](const Segment& segment) {
          return batch.is_tentative(segment);
        })) {
      save_inputs(index, batch, rows);
    }
    for (const Segment& segment : batch.segments) {
      KAMERTON_ASSERT(std::ranges::count(batch.segments, segment.state, &Segment::state) == 1);
      std::span<float> state = part_of(segment.state);
      std::vector<float> copy;
      if (batch.is_tentative(segment) || only_recalls) {
        copy.assign(state.begin(), state.end());
        state = copy;
      }
      if (segment.position == 0) {
        std::ranges::fill(state, 0);
      }
      int next = segment.first_row;
      const auto advance_to = [&](int end) {
        const auto part = [&](ActivationId id) {
          const Rows all = rows(id);
          const std::size_t width = all.width;
          return Rows{all.values.subspan(next * width, (end - next) * width), all.width};
        };
        if (next < end) {
          const auto tokens =
              batch.tokens.empty() ? batch.tokens : batch.tokens.subspan(next, end - next);
          advance(op, Run{part, tokens, state, threads_});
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

  void for_each_part(CacheGroup group, const auto& function) {
    for (int part = 0; part < std::ssize(layout_.parts()); ++part) {
      if (layout_.parts()[part].group == group) {
        function(part);
      }
    }
  }

  std::span<std::byte> bytes_of(int index, SlotId slot) {
    const CacheLayout::Part& part = layout_.parts()[index];
    KAMERTON_ASSERT(slot >= 0 && slot < limits_.slots(part.group));
    return std::as_writable_bytes(std::span(slots_[index])).subspan(slot * part.bytes, part.bytes);
  }

  const Program& program_;
  StageOptions options_;
  StageLimits limits_;
  int threads_;
  CacheLayout layout_;
  std::vector<std::vector<float>> slots_;  ///< For each part, in the device-neutral layout.
  std::vector<std::vector<float>> activations_;
  std::vector<std::array<Candidate, max_candidates>> candidates_;
  std::vector<Prediction> predictions_;
  std::map<int, Inputs> tentative_inputs_;  ///< By op.
};

}  // namespace

std::unique_ptr<Stage> make_stage(const Program& program, OpRange ops, const StageOptions& options,
                                  int threads) {
  return std::make_unique<ReferenceStage>(program, ops, options, threads);
}

}  // namespace kamerton::reference
