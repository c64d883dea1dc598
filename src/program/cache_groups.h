#pragma once

#include <array>
#include <cstdint>

/// What a model remembers of a sequence falls into groups. Each group has its own pool of equal
/// slots, and a slot holds the share of every op in the group.
namespace kamerton {

enum class CacheGroup : std::int32_t {
  full,       ///< Pages of keys and values, for layers that may see any earlier position.
  windowed,   ///< The same, for layers that see only the latest positions.
  recurrent,  ///< One state for each sequence.
};

inline constexpr std::array cache_groups{CacheGroup::full, CacheGroup::windowed,
                                         CacheGroup::recurrent};
inline constexpr std::array paged_groups{CacheGroup::full, CacheGroup::windowed};

template <typename Value>
struct ByGroup {
  Value full{};
  Value windowed{};
  Value recurrent{};

  constexpr Value& operator[](CacheGroup group) { return pick(*this, group); }
  constexpr const Value& operator[](CacheGroup group) const { return pick(*this, group); }

 private:
  static constexpr auto& pick(auto& self, CacheGroup group) {
    return group == CacheGroup::full       ? self.full
           : group == CacheGroup::windowed ? self.windowed
                                           : self.recurrent;
  }
};

/// A slot's number within its group.
using SlotId = std::int32_t;
using PageId = SlotId;
using StateId = SlotId;

/// A page holds this many consecutive positions of one sequence.
inline constexpr int page_tokens = 64;
/// Stands in a page table for a page that has fallen behind the window.
inline constexpr PageId no_page = -1;

struct CacheSlot {
  CacheGroup group = CacheGroup::full;
  SlotId id = 0;
};

/// From one slot of a group to another.
struct SlotCopy {
  SlotId from = 0;
  SlotId to = 0;
};

}  // namespace kamerton
