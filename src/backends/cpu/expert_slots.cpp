#include "backends/cpu/expert_slots.h"

#include <algorithm>
#include <utility>

#include "base/storage.h"

namespace kamerton::cpu {

ExpertSlots::ExpertSlots(const ExpertsOp& op, int slots)
    : stacks_{&op.up, &op.down},
      slots_(std::clamp<std::int64_t>(slots, 1, op.up.shape[2])),
      slot_of_expert_(op.up.shape[2], none) {
  if (op.gated()) {
    stacks_.insert(stacks_.begin(), &op.gate);
  }
  for (int projection = 0; projection < std::ssize(stacks_); ++projection) {
    slot_bytes_ += PackedMatrix(source(0, projection)).bytes();
  }
}

void ExpertSlots::allocate() {
  memory_ = HostBuffer(bytes(), "experts");
}

bool ExpertSlots::request(int expert) {
  if (const int slot = slot_of_expert_[expert]; slot != none) {
    slots_[slot].last_use = ++clock_;
    return true;
  }
  for (const Tensor* stack : stacks_) {
    if (stack->storage) {
      stack->storage->read_ahead(stack->row_range(expert * stack->shape[1], stack->shape[1]));
    }
  }
  return false;
}

void ExpertSlots::load(int expert, ThreadPool& pool) {
  const auto slot = std::ranges::min_element(slots_, {}, &Slot::last_use);
  const auto number = static_cast<int>(slot - slots_.begin());
  if (const int evicted = std::exchange(slot->expert, expert); evicted != none) {
    slot_of_expert_[evicted] = none;
  }
  slot_of_expert_[expert] = number;
  slot->last_use = ++clock_;
  std::byte* next = memory_.data() + number * slot_bytes_;
  for (int projection = 0; projection < std::ssize(stacks_); ++projection) {
    slot->sources.at(projection) = source(expert, projection);
    PackedMatrix& packed = slot->matrices.at(projection).emplace(slot->sources.at(projection));
    packed.fill(next, pool);
    next += packed.bytes();
  }
}

const PackedMatrix& ExpertSlots::matrix(int expert, const Tensor& stack) const {
  const auto projection = std::ranges::find(stacks_, &stack) - stacks_.begin();
  return slots_[slot_of_expert_[expert]].matrices.at(projection).value();
}

Tensor ExpertSlots::source(int expert, int projection) const {
  const Tensor& stack = *stacks_.at(projection);
  return stack.slice(expert * stack.shape[1], stack.shape[1]);
}

}  // namespace kamerton::cpu
