#include "backends/cpu/state_slots.h"

#include <algorithm>

#include "base/error.h"

namespace kamerton::cpu {

StateSlots::StateSlots(const CacheLayout& layout, int slots, int spares)
    : layout_(layout), slots_(slots), spares_(spares) {
  for (const CacheLayout::Part& part : layout.parts()) {
    offsets_.push_back(slot_bytes_);
    if (part.group == CacheGroup::recurrent) {
      recurrent_parts_.push_back(static_cast<int>(offsets_.size()) - 1);
      slot_bytes_ += part.bytes;
      spare_bytes_ = std::max(spare_bytes_, part.bytes);
    }
  }
}

void StateSlots::allocate(bool lock_memory) {
  if (bytes() > 0) {
    memory_ = HostBuffer(bytes(), "recurrent state", lock_memory);
  }
}

std::span<std::byte> StateSlots::bytes_of(int part, StateId state) const {
  KAMERTON_ASSERT(state >= 0 && state < slots_ + spares_);
  const std::size_t offset = state < slots_
                                 ? state * slot_bytes_ + offsets_[part]
                                 : slots_ * slot_bytes_ + (state - slots_) * spare_bytes_;
  return {memory_.data() + offset, layout_.parts()[part].bytes};
}

void StateSlots::copy_part(int part, SlotCopy copy) {
  std::ranges::copy(bytes_of(part, copy.from), bytes_of(part, copy.to).begin());
}

void StateSlots::copy_state(SlotCopy copy) {
  for (const int part : recurrent_parts_) {
    copy_part(part, copy);
  }
}

void StateSlots::export_state(StateId state, std::span<std::byte> bytes) const {
  for (const int part : recurrent_parts_) {
    std::ranges::copy(bytes_of(part, state), &bytes[layout_.parts()[part].offset]);
  }
}

void StateSlots::import_state(StateId state, std::span<const std::byte> bytes) {
  for (const int part : recurrent_parts_) {
    const std::span<std::byte> own = bytes_of(part, state);
    std::ranges::copy(bytes.subspan(layout_.parts()[part].offset, own.size()), own.begin());
  }
}

}  // namespace kamerton::cpu
