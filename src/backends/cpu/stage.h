#pragma once

#include <array>
#include <deque>
#include <memory>
#include <vector>

#include "backends/backend.h"
#include "backends/cpu/expert_slots.h"
#include "backends/cpu/kv_cache.h"
#include "backends/cpu/offloaded_layers.h"
#include "backends/cpu/operation.h"
#include "backends/cpu/packed_weights.h"
#include "backends/cpu/rotations.h"
#include "backends/cpu/state_slots.h"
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
  void submit(const Batch& batch, OpRange part) override { run_operations(batch, part, {}); }
  std::span<const Prediction> wait() override { return predictions_; }
  void accept(const Segment& kept) override;
  std::span<const Prediction> profile(const Batch& batch, OpRange part,
                                      std::span<double> seconds) override;
  void copy_slots(CacheGroup group, std::span<const SlotCopy> copies) override;
  void export_slot(CacheSlot slot, std::span<std::byte> bytes) override;
  void import_slot(CacheSlot slot, std::span<const std::byte> bytes) override;

 private:
  /// A copy of what a recurrent op read of an activation in a tentative batch, for `accept`.
  struct SavedInput {
    ActivationId activation = 0;
    ScratchArray<float> rows;
  };

  struct Entry {
    std::unique_ptr<Operation> operation;  ///< Null if the op is absent.
    bool runs_on_outputs = false;
    bool advances_state = false;
    std::vector<SavedInput> saved_inputs;
    std::array<Token, max_decode_rows> saved_tokens{};
  };

  static constexpr int most_tentative_segments = max_decode_rows / 2;

  std::unique_ptr<Operation> make_operation(int index, int max_rows, const StageOptions& options);
  [[nodiscard]] KvCache& pages_of(CacheGroup group) {
    return group == CacheGroup::windowed ? window_pages_ : pages_;
  }
  Rotations& rotations_for(const Rope& rope);
  [[nodiscard]] std::size_t capacity(ActivationId activation) const;
  [[nodiscard]] Context context_for(const Batch& batch) const;
  /// Context::adapted_rows for the batch's rows, and then for its outputs.
  std::array<std::span<const Segment* const>, 2> list_adapted_rows(const Batch& batch);
  /// `seconds` may be empty.
  void run_operations(const Batch& batch, OpRange part, std::span<double> seconds);
  void run_in_rounds(int op, const Context& context, std::span<const Round> rounds);
  /// Keeps a recurrent op's inputs, and gives its tentative segments copies of their states.
  void run_tentatively(int op, const Context& context);

  const Program& program_;
  Settings settings_;
  PackedWeights weights_;
  std::deque<ExpertSlots> expert_slots_;
  OffloadedLayers offloaded_;
  CacheLayout cache_layout_;
  std::vector<bool> used_;  ///< By activation. The others get no room.
  KvCache pages_{cache_layout_, CacheGroup::full, settings_.limits.pages};
  KvCache window_pages_{cache_layout_, CacheGroup::windowed, settings_.limits.window_pages};
  StateSlots states_{cache_layout_, settings_.limits.states,
                     settings_.limits.drafts ? most_tentative_segments : 0};
  std::deque<Rotations> rotations_;
  std::vector<Prediction> predictions_;
  std::vector<Entry> entries_;
  std::vector<const Segment*> adapted_rows_;
  RoundCutter rounds_{settings_.limits};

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
