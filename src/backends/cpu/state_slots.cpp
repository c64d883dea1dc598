#include "backends/cpu/state_slots.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace kamerton::cpu {

std::size_t StateSlots::add(std::size_t bytes) {
  return std::exchange(slot_bytes_, slot_bytes_ + bytes);
}

void StateSlots::allocate(bool lock_memory) {
  if (bytes() > 0) {
    memory_ = HostBuffer(bytes(), "recurrent state", lock_memory);
  }
}

std::span<std::byte> StateSlots::slot(StateId state) const {
  KAMERTON_ASSERT(slot_bytes_ == 0 || (state >= 0 && state < slots_));
  return {memory_.data() + state * slot_bytes_, slot_bytes_};
}

float* StateSlots::floats(StateId state, std::size_t offset) const {
  return reinterpret_cast<float*>(slot(state).data() + offset);
}

void StateSlots::copy_state(StateId from, StateId to) {
  if (from != to) {
    import_state(to, slot(from));
  }
}

void StateSlots::copy_part(Part part, StateId from, StateId to) {
  std::ranges::copy(slot(from).first(part.end).subspan(part.begin),
                    slot(to).subspan(part.begin).begin());
}

void StateSlots::export_state(StateId state, std::span<std::byte> bytes) const {
  KAMERTON_ASSERT(bytes.size() == slot_bytes_);
  std::ranges::copy(slot(state), bytes.begin());
}

void StateSlots::import_state(StateId state, std::span<const std::byte> bytes) {
  KAMERTON_ASSERT(bytes.size() == slot_bytes_);
  std::ranges::copy(bytes, slot(state).begin());
}

}  // namespace kamerton::cpu
