#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/cpu/system/host_buffer.h"
#include "program/cache_layout.h"

namespace kamerton::cpu {

/// The recurrent state of a stage, as [slot][part], each part in the device-neutral layout. Parts
/// are numbered as in the layout.
class StateSlots {
 public:
  /// The layout must outlive it. The ids after the slots' are for `spares`, each of which holds any
  /// one part at a time.
  StateSlots(const CacheLayout& layout, int slots, int spares);

  [[nodiscard]] std::size_t bytes() const { return slot_bytes_ * slots_ + spare_bytes_ * spares_; }
  void allocate(bool lock_memory);

  [[nodiscard]] std::span<std::byte> bytes_of(int part, StateId state) const;

  void copy_part(int part, SlotCopy copy);
  void copy_state(SlotCopy copy);
  void export_state(StateId state, std::span<std::byte> bytes) const;
  void import_state(StateId state, std::span<const std::byte> bytes);

 private:
  const CacheLayout& layout_;
  int slots_;
  int spares_;
  std::vector<int> recurrent_parts_;
  std::vector<std::size_t> offsets_;  ///< In a slot, by part.
  std::size_t slot_bytes_ = 0;
  std::size_t spare_bytes_ = 0;
  HostBuffer memory_;
};

/// One op's part of every slot.
struct OpStates {
  const StateSlots& slots;
  int part = 0;

  [[nodiscard]] float* operator[](StateId state) const {
    return reinterpret_cast<float*>(slots.bytes_of(part, state).data());
  }
};

}  // namespace kamerton::cpu
