#include "backends/cpu/stage.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "backends/cpu/attention.h"
#include "backends/cpu/experts.h"
#include "backends/cpu/linear.h"
#include "backends/cpu/mixers.h"
#include "backends/cpu/outputs.h"
#include "backends/cpu/route.h"
#include "base/error.h"
#include "base/overloaded.h"

namespace kamerton::cpu {
namespace {

bool makes_embeddings(const Program& program) {
  return std::holds_alternative<EmbedOp>(program.ops.front()) &&
         !std::holds_alternative<SelectOp>(program.ops.back());
}

}  // namespace

CpuStage::CpuStage(const Program& program, OpRange ops, const StageOptions& options,
                   Settings settings)
    : Stage(ops),
      program_(program),
      settings_(std::move(settings)),
      offloaded_(program, options.picks, settings_),
      cache_(options.cache, settings_.limits.pages) {
  check_cache_formats(program.slice(ops), options.cache);
  std::size_t shared_bytes = 0;
  for (int index = ops.begin; index < ops.end; ++index) {
    const bool on_outputs = program.runs_on_outputs(index);
    steps_on_all_rows_ += on_outputs ? 0 : 1;
    state_parts_.push_back({states_.slot_bytes(), states_.slot_bytes()});
    if (options.is_absent(index)) {
      steps_.emplace_back();
      continue;
    }
    const int max_rows = on_outputs ? settings_.limits.outputs : settings_.limits.rows;
    const Step& step = *steps_.emplace_back(
        offloaded_.wrap(index, max_rows, make_step(program.ops[index], max_rows)));
    state_parts_.back().end = states_.slot_bytes();
    shared_bytes = std::max(shared_bytes, step.shared_scratch_bytes());
    thread_scratch_bytes_ = std::max(thread_scratch_bytes_, step.thread_scratch_bytes());
  }
  for (ActivationId id = 0; id < std::ssize(program.activations); ++id) {
    activation_arrays_.push_back(layout_.add<float>(capacity(id)));
  }
  shared_scratch_ = layout_.add<std::byte>(shared_bytes);
  thread_scratch_ = layout_.add<std::byte>(thread_scratch_bytes_ * settings_.most_threads());
}

std::unique_ptr<Step> CpuStage::make_step(const Op& op, int max_rows) {
  return std::visit(
      Overloaded{
          [&](const EmbedOp& embed) { return make_embed(embed, settings_, weights_); },
          [&](const LinearOp& linear) {
            return make_linear(linear, max_rows, settings_, weights_, makes_embeddings(program_));
          },
          [&](const AttentionOp& attention) {
            return make_attention(attention, settings_, cache_, rotations_for(attention.rope));
          },
          [&](const RouteOp& route) { return make_route(route, max_rows, settings_, weights_); },
          [&](const ExpertsOp& experts) {
            const int used = program_.activations[experts.route].width / 2;
            return make_experts(experts, used, max_rows, settings_, weights_);
          },
          [&](const UnfoldOp& unfold) { return make_unfold(unfold); },
          [&](const NormOp& norm) { return make_norm(norm, settings_); },
          [&](const ShortConvOp& conv) { return make_short_conv(conv, settings_, states_); },
          [&](const DeltaNetOp& delta) { return make_delta_net(delta, settings_, states_); },
          [&](const KeepOutputsOp& keep) { return make_keep_outputs(keep); },
          [&](const SelectOp& select) { return make_select(select, settings_, predictions_); },
      },
      op);
}

Rotations& CpuStage::rotations_for(const Rope& rope) {
  const auto found = std::ranges::find_if(
      rotations_, [&](const Rotations& rotations) { return rotations.serves(rope); });
  return found != rotations_.end() ? *found : rotations_.emplace_back(rope, settings_.limits.rows);
}

std::size_t CpuStage::capacity(ActivationId activation) const {
  const Activation& description = program_.activations.at(activation);
  return static_cast<std::size_t>(description.width) *
         activation_rows(description, settings_.limits);
}

MemoryUse CpuStage::memory_use() const {
  return {.weights = weights_.bytes(),
          .cache = cache_.bytes() + states_.bytes(),
          .scratch = layout_.bytes()};
}

void CpuStage::load(bool lock_memory) {
  cache_.allocate(lock_memory);
  states_.allocate(lock_memory);
  scratch_ = HostBuffer(layout_.bytes(), "activations", lock_memory);
  for (ActivationId id = 0; id < std::ssize(activation_arrays_); ++id) {
    activations_.push_back(
        {activation_arrays_[id].in(scratch_.data()), program_.activations[id].width});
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

std::span<const Prediction> CpuStage::run(const Batch& batch, OpRange part) {
  return run_steps(batch, part, {});
}

std::span<const Prediction> CpuStage::profile(const Batch& batch, OpRange part,
                                              std::span<double> seconds) {
  KAMERTON_ASSERT(std::ssize(seconds) >= part.end - part.begin);
  return run_steps(batch, part, seconds);
}

std::span<const Prediction> CpuStage::run_steps(const Batch& batch, OpRange part,
                                                std::span<double> seconds) {
  using Clock = std::chrono::steady_clock;
  const auto outputs = static_cast<int>(batch.outputs.size());
  KAMERTON_ASSERT(batch.rows() <= settings_.limits.rows && outputs <= settings_.limits.outputs);
  KAMERTON_ASSERT(ops().begin <= part.begin && part.end <= ops().end);
  const bool generating = batch.rows() == std::ssize(batch.segments);
  const ThreadPlan& threads = settings_.plan(generating);
  const ScopedAffinity affinity(threads.cpus.front());
  Context context{.batch = batch,
                  .rows = 0,
                  .activations = activations_,
                  .pool = generating && decode_pool_ ? *decode_pool_ : *pool_,
                  .threads = generating ? threads.decode : threads.prefill,
                  .shared_scratch = shared_scratch_.in(scratch_.data()),
                  .thread_scratch = thread_scratch_.in(scratch_.data()),
                  .thread_scratch_bytes = thread_scratch_bytes_};
  predictions_.clear();
  const auto rounds = batch.snapshots.empty() ? std::span<const Round>() : rounds_.cut(batch);
  for (int op = part.begin; op < part.end; ++op) {
    const std::size_t index = op - ops().begin;
    context.rows = index < steps_on_all_rows_ ? batch.rows() : outputs;
    if (context.rows == 0 || !steps_[index]) {
      continue;
    }
    const Clock::time_point start = seconds.empty() ? Clock::time_point() : Clock::now();
    if (!rounds.empty() && state_parts_[index].begin < state_parts_[index].end) {
      run_in_rounds(index, context, rounds);
    } else {
      steps_[index]->run(context);
    }
    if (!seconds.empty()) {
      seconds[op - part.begin] += std::chrono::duration<double>(Clock::now() - start).count();
    }
  }
  return predictions_;
}

void CpuStage::run_in_rounds(std::size_t index, const Context& context,
                             std::span<const Round> rounds) {
  for (const auto& [pieces, copies] : rounds) {
    const Batch part{.segments = pieces};
    steps_[index]->run({part, context.rows, context.activations, context.pool, context.threads,
                        context.shared_scratch, context.thread_scratch,
                        context.thread_scratch_bytes});
    for (const auto& [from, to] : copies) {
      states_.copy_part(state_parts_[index], from, to);
    }
  }
}

void CpuStage::copy_page(PageId from, PageId to) {
  cache_.copy_page(from, to);
}

void CpuStage::export_page(PageId page, std::span<std::byte> bytes) {
  cache_.export_page(page, bytes);
}

void CpuStage::import_page(PageId page, std::span<const std::byte> bytes) {
  cache_.import_page(page, bytes);
}

void CpuStage::copy_state(StateId from, StateId to) {
  states_.copy_state(from, to);
}

void CpuStage::export_state(StateId state, std::span<std::byte> bytes) {
  states_.export_state(state, bytes);
}

void CpuStage::import_state(StateId state, std::span<const std::byte> bytes) {
  states_.import_state(state, bytes);
}

}  // namespace kamerton::cpu
