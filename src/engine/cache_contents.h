#pragma once

#include <algorithm>

#include "program/cache_layout.h"

/// What kinds of thing a model remembers of a sequence.
namespace kamerton {

/// If not, its pages are empty, and only name the prefixes that the prompt cache has snapshots of.
inline bool has_keys(const CacheLayout& layout) {
  return std::ranges::any_of(layout.parts(),
                             [](const CacheLayout::Part& part) { return part.key_bytes > 0; });
}

inline bool has_values(const CacheLayout& layout) {
  return std::ranges::any_of(layout.parts(),
                             [](const CacheLayout::Part& part) { return part.value_bytes > 0; });
}

/// Whether a sequence can resume only from a snapshot. The state that Carry ops share does not
/// count: it serves drafters alone, so to lose it costs at most a guess.
inline bool needs_snapshots(const CacheLayout& layout) {
  return std::ranges::any_of(layout.parts(), [](const CacheLayout::Part& part) {
    return part.group == CacheGroup::recurrent && !part.shared_state;
  });
}

}  // namespace kamerton
