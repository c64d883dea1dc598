#pragma once

#include <cstddef>
#include <span>

#include "backends/cpu/system/host_buffer.h"
#include "program/batch.h"

namespace kamerton::cpu {

/// The recurrent state of a stage. Each slot is in the device-neutral layout.
class StateSlots {
 public:
  /// The bytes [begin, end) of every slot.
  struct Part {
    std::size_t begin = 0;
    std::size_t end = 0;
  };

  explicit StateSlots(int slots) : slots_(slots) {}

  /// Returns where an op's state starts in every slot. Each op is added before `allocate`.
  std::size_t add(std::size_t bytes);
  [[nodiscard]] std::size_t bytes() const { return slot_bytes_ * slots_; }
  [[nodiscard]] std::size_t slot_bytes() const { return slot_bytes_; }
  void allocate(bool lock_memory);

  [[nodiscard]] float* floats(StateId state, std::size_t offset) const;

  void copy_state(StateId from, StateId to);
  void copy_part(Part part, StateId from, StateId to);
  void export_state(StateId state, std::span<std::byte> bytes) const;
  void import_state(StateId state, std::span<const std::byte> bytes);

 private:
  /// Any state names the empty slot of a stage that has no recurrent op.
  [[nodiscard]] std::span<std::byte> slot(StateId state) const;

  int slots_;
  std::size_t slot_bytes_ = 0;
  HostBuffer memory_;
};

}  // namespace kamerton::cpu
