#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "backends/backend.h"
#include "backends/cpu/kv_cache.h"
#include "backends/cpu/offloaded_layers.h"
#include "backends/cpu/packed_weights.h"
#include "backends/cpu/rotations.h"
#include "backends/cpu/state_slots.h"
#include "backends/cpu/step.h"
#include "backends/rounds.h"

namespace kamerton::cpu {

/// Construction only plans, so that an estimate is the very sum that `load` then allocates.
class CpuStage final : public Stage {
 public:
  CpuStage(const Program& program, OpRange ops, const StageOptions& options, Settings settings);

  [[nodiscard]] MemoryUse memory_use() const;
  /// See OffloadedLayers::load. It comes before `load`, which releases the file's pages.
  void offload(OffloadLink& npu, std::uint64_t spare_bytes) { offloaded_.load(npu, spare_bytes); }
  /// Starts the threads, allocates, and repacks the weights. It comes before any other use.
  void load(bool lock_memory);

  void write(ActivationId activation, std::span<const float> rows) override;
  void read(ActivationId activation, std::span<float> rows) override;
  std::span<const Prediction> run(const Batch& batch, OpRange part) override;
  std::span<const Prediction> profile(const Batch& batch, OpRange part,
                                      std::span<double> seconds) override;
  void copy_page(PageId from, PageId to) override;
  void export_page(PageId page, std::span<std::byte> bytes) override;
  void import_page(PageId page, std::span<const std::byte> bytes) override;
  void copy_state(StateId from, StateId to) override;
  void export_state(StateId state, std::span<std::byte> bytes) override;
  void import_state(StateId state, std::span<const std::byte> bytes) override;

 private:
  std::unique_ptr<Step> make_step(const Op& op, int max_rows);
  Rotations& rotations_for(const Rope& rope);
  [[nodiscard]] std::size_t capacity(ActivationId activation) const;
  /// `seconds` may be empty.
  std::span<const Prediction> run_steps(const Batch& batch, OpRange part,
                                        std::span<double> seconds);
  void run_in_rounds(std::size_t index, const Context& context, std::span<const Round> rounds);

  const Program& program_;
  Settings settings_;
  PackedWeights weights_;
  OffloadedLayers offloaded_;
  KvCache cache_;
  StateSlots states_{settings_.limits.states};
  std::deque<Rotations> rotations_;
  std::vector<Prediction> predictions_;
  std::vector<std::unique_ptr<Step>> steps_;   ///< Null for absent ops.
  std::vector<StateSlots::Part> state_parts_;  ///< By step. Empty unless its op is recurrent.
  RoundCutter rounds_{settings_.limits};
  std::size_t steps_on_all_rows_ = 0;

  ScratchLayout layout_;
  std::vector<ScratchArray<float>> activation_arrays_;
  ScratchArray<std::byte> shared_scratch_;
  ScratchArray<std::byte> thread_scratch_;
  std::size_t thread_scratch_bytes_ = 0;

  HostBuffer scratch_;
  std::vector<Rows> activations_;
  std::unique_ptr<ThreadPool> pool_;
  std::unique_ptr<ThreadPool> decode_pool_;  ///< Null without Settings::decode_threads.
};

}  // namespace kamerton::cpu
