#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/cuda/arena.h"
#include "backends/cuda/courier.h"
#include "backends/cuda/kernels/mixers.h"
#include "backends/cuda/kernels/slots.h"

namespace kamerton::cuda {

/// A stage's parts of the cache, in an arena. Each op's keys, values or state lie together for all
/// slots. Making one touches no device.
class CacheMemory {
 public:
  /// The members that an op's kind does not have are empty.
  struct Part {
    CacheGroup group = CacheGroup::full;
    int padded_width = 0;
    Cache keys;
    Cache values;
    StateSlots states;
  };

  CacheMemory(const Program& program, CacheLayout layout, const StageLimits& limits, Arena& arena);

  /// Of an op that has one.
  [[nodiscard]] const Part& part_of(int op) const { return parts_.at(layout_.part_of(op)); }
  [[nodiscard]] bool holds(CacheGroup group) const { return !groups_[group].arrays.empty(); }

  void enqueue_copies(Stream& stream, CacheGroup group, std::span<const SlotCopy> copies) const;
  /// These two return when they are done. Only one may run at a time.
  void export_slot(Courier& courier, CacheSlot slot, std::span<std::byte> bytes) const;
  void import_slot(Courier& courier, CacheSlot slot, std::span<const std::byte> bytes) const;

  /// Throws unless the group has such a slot.
  void check(CacheSlot slot) const;

 private:
  struct Group {
    std::span<const SlotArray> arrays;  ///< In the device's memory.
    std::vector<PageConversion> conversions;
  };

  Group lay_out(CacheGroup group, Arena& arena);
  /// The device's memory that holds a slot in the device-neutral layout: for a state its own, and
  /// for a page the buffer that it is converted in.
  [[nodiscard]] std::vector<Courier::Parcel> parcels_of(CacheSlot slot) const;

  CacheLayout layout_;
  StageLimits limits_;
  std::vector<Part> parts_;  ///< As in the layout.
  ByGroup<Group> groups_;
  std::byte* portable_page_ = nullptr;
};

}  // namespace kamerton::cuda
