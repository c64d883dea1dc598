#include "backends/cpu/stage.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <set>
#include <utility>

#include "backends/cpu/attention.h"
#include "backends/cpu/conformer.h"
#include "backends/cpu/experts.h"
#include "backends/cpu/index.h"
#include "backends/cpu/latent_attention.h"
#include "backends/cpu/linear.h"
#include "backends/cpu/media.h"
#include "backends/cpu/mixers.h"
#include "backends/cpu/ngram.h"
#include "backends/cpu/outputs.h"
#include "backends/cpu/route.h"
#include "backends/cpu/rows.h"
#include "base/error.h"
#include "base/overloaded.h"

namespace kamerton::cpu {
namespace {

bool makes_embeddings(const Program& program) {
  return program.find(EntryPoint::Yield::rows) != nullptr;
}

bool advances_state(const Op& op) {
  const auto* carry = std::get_if<CarryOp>(&op);
  return carry != nullptr ? carry->input.has_value() : traits_of(op).state_floats > 0;
}

std::vector<bool> used_activations(const Program& program, std::span<const int> ops) {
  std::vector<bool> used(program.activations.size());
  for (const int index : ops) {
    const OpTraits traits = traits_of(program.ops[index]);
    for (const auto& ids : {traits.reads, traits.writes}) {
      for (const ActivationId id : ids) {
        used[id] = true;
      }
    }
  }
  return used;
}

bool only_generates(const Batch& batch) {
  return batch.rows() == std::ssize(batch.segments);
}

}  // namespace

CpuStage::CpuStage(const Program& program, OpRange ops, const StageOptions& options,
                   Settings settings)
    : Stage(ops),
      program_(program),
      settings_(std::move(settings)),
      offloaded_(program, options.picks, settings_),
      cache_layout_(stage_layout(program, ops, options)),
      used_(used_activations(program, present_ops(ops, options))) {
  std::size_t shared_bytes = 0;
  std::set<ActivationId> used;
  for (int index = ops.begin; index < ops.end; ++index) {
    Entry& entry = entries_.emplace_back(Entry{.runs_on_outputs = program.runs_on_outputs(index)});
    if (options.is_absent(index)) {
      continue;
    }
    const int max_rows = entry.runs_on_outputs ? settings_.limits.outputs : settings_.limits.rows;
    entry.operation = offloaded_.wrap(index, max_rows, make_operation(index, max_rows, options));
    shared_bytes = std::max(shared_bytes, entry.operation->shared_scratch_bytes());
    thread_scratch_bytes_ =
        std::max(thread_scratch_bytes_, entry.operation->thread_scratch_bytes());
    const OpTraits traits = traits_of(program.ops[index]);
    used.insert(traits.reads.begin(), traits.reads.end());
    used.insert(traits.writes.begin(), traits.writes.end());
    entry.advances_state = advances_state(program.ops[index]);
    if (entry.advances_state && settings_.limits.drafts) {
      for (const ActivationId id : traits.reads) {
        const std::size_t width = program.activations[id].width;
        entry.saved_inputs.push_back({id, layout_.add<float>(max_decode_rows * width)});
      }
    }
  }
  for (ActivationId id = 0; id < std::ssize(program.activations); ++id) {
    activation_arrays_.push_back(layout_.add<float>(used.contains(id) ? capacity(id) : 0));
  }
  shared_scratch_ = layout_.add<std::byte>(shared_bytes);
  thread_scratch_ = layout_.add<std::byte>(thread_scratch_bytes_ * settings_.most_threads());
}

std::unique_ptr<Operation> CpuStage::make_operation(int index, int max_rows,
                                                    const StageOptions& options) {
  const int part = cache_layout_.part_of(index);
  const OpStates states{states_, part};
  return std::visit(
      Overloaded{
          [&](const EmbedOp& embed) { return make_embed(embed, settings_, weights_); },
          [&](const LinearOp& linear) {
            return make_linear(linear, max_rows, settings_, weights_, makes_embeddings(program_));
          },
          [&](const AttentionOp& attention) {
            return make_attention(attention, settings_, pages_of(cache_layout_.parts()[part].group),
                                  part, rotations_for(attention.heads.rope), attention.heads.width);
          },
          [&](const LatentAttentionOp& latent) {
            return make_latent_attention(latent, settings_, weights_, pages_, part,
                                         rotations_for(latent.rope));
          },
          [&](const IndexOp& op) {
            return make_index(op, settings_, pages_, part, rotations_for(op.rope));
          },
          [&](const RouteOp& route) { return make_route(route, max_rows, settings_, weights_); },
          [&](const ExpertsOp& experts) {
            const int used = program_.used_experts(experts.route);
            ExpertSlots* cache = options.is_cached(index)
                                     ? &expert_slots_.emplace_back(experts, options.expert_slots)
                                     : nullptr;
            return make_experts(experts, used, max_rows, settings_, weights_, cache);
          },
          [&](const UnfoldOp& unfold) { return make_unfold(unfold); },
          [&](const NormOp& norm) { return make_norm(norm, settings_); },
          [&](const ShortConvOp& conv) { return make_short_conv(conv, settings_, states); },
          [&](const BlockConvOp& conv) { return make_block_conv(conv); },
          [&](const DeltaNetOp& delta) { return make_delta_net(delta, settings_, states); },
          [&](const CarryOp& carry) { return make_carry(carry, states); },
          [&](const SiluConvOp& conv) { return make_silu_conv(conv, settings_, states); },
          [&](const ScanOp& scan) { return make_scan(scan, settings_, states); },
          [&](const NgramOp& ngram) { return make_ngram(ngram, settings_, states); },
          [&](const HadamardOp& hadamard) { return make_hadamard(hadamard, settings_); },
          [&](const MixOp& mix) { return make_mix(mix, settings_); },
          [&](const SpreadOp& spread) { return make_spread(spread, settings_); },
          [&](const SpliceOp& splice) { return make_splice(splice, settings_); },
          [&](const GatherOp& gather) { return make_gather(gather, settings_, weights_); },
          [&](const FoldOp& fold) { return make_fold(fold, settings_); },
          [&](const PointwiseOp& pointwise) { return make_pointwise(pointwise, settings_); },
          [&](const SubsampleOp& op) { return make_subsample(op, settings_); },
          [&](const RelativeAttentionOp& op) { return make_relative_attention(op, settings_); },
          [&](const GluConvOp& op) { return make_glu_conv(op, settings_); },
          [&](const KeepOutputsOp& keep) { return make_keep_outputs(keep); },
          [&](const SelectOp& select) { return make_select(select, settings_, predictions_); },
      },
      program_.ops[index]);
}

Rotations& CpuStage::rotations_for(const Rope& rope) {
  const auto found = std::ranges::find_if(
      rotations_, [&](const Rotations& rotations) { return rotations.serves(rope); });
  return found != rotations_.end() ? *found : rotations_.emplace_back(rope, settings_.limits.rows);
}

std::size_t CpuStage::capacity(ActivationId activation) const {
  if (!used_.at(activation)) {
    return 0;
  }
  const Activation& description = program_.activations.at(activation);
  return static_cast<std::size_t>(description.width) *
         activation_rows(description, settings_.limits);
}

MemoryUse CpuStage::memory_use() const {
  MemoryUse use{.weights = weights_.bytes(),
                .cache = pages_.bytes() + window_pages_.bytes() + states_.bytes(),
                .scratch = layout_.bytes()};
  for (const ExpertSlots& slots : expert_slots_) {
    use.experts += slots.bytes();
  }
  return use;
}

void CpuStage::load(bool lock_memory) {
  pages_.allocate(lock_memory);
  window_pages_.allocate(lock_memory);
  states_.allocate(lock_memory);
  for (ExpertSlots& slots : expert_slots_) {
    slots.allocate();
  }
  scratch_ = HostBuffer(layout_.bytes(), "activations", lock_memory);
  for (ActivationId id = 0; id < std::ssize(activation_arrays_); ++id) {
    activations_.push_back(
        {activation_arrays_[id].in(scratch_.data()), program_.activations[id].width});
  }
  if (settings_.limits.adapters > 0) {
    adapted_rows_.reserve(settings_.limits.rows + settings_.limits.outputs);
  }
  pool_ = std::make_unique<ThreadPool>(settings_.threads);
  if (settings_.decode_threads) {
    decode_pool_ = std::make_unique<ThreadPool>(*settings_.decode_threads);
  }
  const ScopedAffinity affinity(settings_.threads.cpus.front());
  weights_.load(*pool_, lock_memory);
}

void CpuStage::write(ActivationId activation, std::span<const float> rows) {
  KAMERTON_ASSERT(rows.size() <= capacity(activation));
  std::ranges::copy(rows, activations_[activation].first);
}

void CpuStage::read(ActivationId activation, std::span<float> rows) {
  KAMERTON_ASSERT(rows.size() <= capacity(activation));
  std::copy_n(activations_[activation].first, rows.size(), rows.begin());
}

std::span<const Prediction> CpuStage::profile(const Batch& batch, OpRange part,
                                              std::span<double> seconds) {
  KAMERTON_ASSERT(std::ssize(seconds) >= part.end - part.begin);
  run_operations(batch, part, seconds);
  return predictions_;
}

Context CpuStage::context_for(const Batch& batch) const {
  const bool generating = only_generates(batch);
  const ThreadPlan& threads = settings_.plan(generating);
  return {.batch = batch,
          .rows = batch.rows(),
          .activations = activations_,
          .pool = generating && decode_pool_ ? *decode_pool_ : *pool_,
          .threads = generating ? threads.decode : threads.prefill,
          .shared_scratch = shared_scratch_.in(scratch_.data()),
          .thread_scratch = thread_scratch_.in(scratch_.data()),
          .thread_scratch_bytes = thread_scratch_bytes_};
}

std::array<std::span<const Segment* const>, 2> CpuStage::list_adapted_rows(const Batch& batch) {
  if (!batch.uses_adapters()) {
    return {};
  }
  adapted_rows_.clear();
  for (const Segment& segment : batch.segments) {
    adapted_rows_.insert(adapted_rows_.end(), segment.rows, &segment);
  }
  for (const OutputRequest& output : batch.outputs) {
    adapted_rows_.push_back(&batch.segment_of(output.row));
  }
  const std::span<const Segment* const> all = adapted_rows_;
  return {all.first(batch.rows()), all.subspan(batch.rows())};
}

void CpuStage::run_operations(const Batch& batch, OpRange part, std::span<double> seconds) {
  using Clock = std::chrono::steady_clock;
  const auto outputs = static_cast<int>(batch.outputs.size());
  KAMERTON_ASSERT(batch.rows() <= settings_.limits.rows && outputs <= settings_.limits.outputs);
  KAMERTON_ASSERT(ops().begin <= part.begin && part.end <= ops().end);
  const ScopedAffinity affinity(settings_.plan(only_generates(batch)).cpus.front());
  Context context = context_for(batch);
  const auto [adapted_rows, adapted_outputs] = list_adapted_rows(batch);
  predictions_.clear();
  const auto rounds = batch.snapshots.empty() ? std::span<const Round>() : rounds_.cut(batch);
  const bool tentative = batch.phase == Phase::decode && !only_generates(batch);
  KAMERTON_ASSERT(!tentative || (settings_.limits.drafts && batch.rows() <= max_decode_rows));
  for (int op = part.begin; op < part.end; ++op) {
    const Entry& entry = entries_[op - ops().begin];
    context.rows = entry.runs_on_outputs ? outputs : batch.rows();
    context.adapted_rows = entry.runs_on_outputs ? adapted_outputs : adapted_rows;
    if (context.rows == 0 || !entry.operation) {
      continue;
    }
    const Clock::time_point start = seconds.empty() ? Clock::time_point() : Clock::now();
    if (entry.advances_state && tentative) {
      run_tentatively(op, context);
    } else if (entry.advances_state && !rounds.empty()) {
      run_in_rounds(op, context, rounds);
    } else {
      entry.operation->run(context);
    }
    if (!seconds.empty()) {
      seconds[op - part.begin] += std::chrono::duration<double>(Clock::now() - start).count();
    }
  }
}

void CpuStage::run_in_rounds(int op, const Context& context, std::span<const Round> rounds) {
  for (const auto& [pieces, copies] : rounds) {
    entries_[op - ops().begin].operation->run(
        context.with({.tokens = context.batch.tokens, .segments = pieces}));
    for (const SlotCopy copy : copies) {
      states_.copy_part(cache_layout_.part_of(op), copy);
    }
  }
}

void CpuStage::run_tentatively(int op, const Context& context) {
  Entry& entry = entries_[op - ops().begin];
  for (const auto& [id, rows] : entry.saved_inputs) {
    std::copy(activations_[id][0], activations_[id][context.rows], rows.in(scratch_.data()));
  }
  std::ranges::copy(context.batch.tokens, entry.saved_tokens.begin());
  std::array<Segment, max_decode_rows> storage;
  const std::span segments(storage.begin(),
                           std::ranges::copy(context.batch.segments, storage.begin()).out);
  for (StateId spare = settings_.limits.states; Segment & segment : segments) {
    if (context.batch.is_tentative(segment)) {
      states_.copy_part(cache_layout_.part_of(op), {.from = segment.state, .to = spare});
      segment.state = spare++;
    }
  }
  entry.operation->run(
      context.with({.tokens = context.batch.tokens, .segments = segments, .phase = Phase::decode}));
}

void CpuStage::accept(const Segment& kept) {
  Batch batch{.segments = {&kept, 1}, .phase = Phase::decode};
  const ScopedAffinity affinity(settings_.plan(only_generates(batch)).cpus.front());
  for (const Entry& entry : entries_) {
    for (const auto& [id, rows] : entry.saved_inputs) {
      const Rows saved{rows.in(scratch_.data()), activations_[id].width};
      std::copy(saved[kept.first_row], saved[batch.rows()], activations_[id][kept.first_row]);
    }
    if (entry.advances_state) {
      batch.tokens = entry.saved_tokens;
      entry.operation->run(context_for(batch));
    }
  }
}

void CpuStage::copy_slots(CacheGroup group, std::span<const SlotCopy> copies) {
  for (const SlotCopy copy : copies) {
    if (group == CacheGroup::recurrent) {
      states_.copy_state(copy);
    } else {
      pages_of(group).copy_page(copy);
    }
  }
}

void CpuStage::export_slot(CacheSlot slot, std::span<std::byte> bytes) {
  KAMERTON_ASSERT(bytes.size() == cache_layout_.slot_bytes(slot.group));
  if (slot.group == CacheGroup::recurrent) {
    states_.export_state(slot.id, bytes);
  } else {
    pages_of(slot.group).export_page(slot.id, bytes);
  }
}

void CpuStage::import_slot(CacheSlot slot, std::span<const std::byte> bytes) {
  KAMERTON_ASSERT(bytes.size() == cache_layout_.slot_bytes(slot.group));
  if (slot.group == CacheGroup::recurrent) {
    states_.import_state(slot.id, bytes);
  } else {
    pages_of(slot.group).import_page(slot.id, bytes);
  }
}

}  // namespace kamerton::cpu
