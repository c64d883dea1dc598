#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "program/cache_groups.h"
#include "program/program.h"

namespace kamerton {

struct CacheFormats {
  WeightFormat keys = WeightFormat::f16;  ///< f16, q8_0 or q4_0.
  WeightFormat values = WeightFormat::f16;
};

/// Which ops keep what in each group, and the device-neutral layout in which slots are exported. A
/// slot holds its group's parts in the order of their ops, whatever devices those run on.
class CacheLayout {
 public:
  /// One op's share of every slot of a group, or that of several ops with one cache.
  ///
  /// In a page it is the keys and then any values, each as [KV head][page_tokens][head width] in
  /// its format's GGUF blocks. In a state it is the floats that ops.h describes.
  struct Part {
    CacheGroup group = CacheGroup::full;
    std::size_t offset = 0;
    std::size_t bytes = 0;
    bool shared_state = false;
    KvShape kv;
    std::size_t key_bytes = 0;  ///< Of one head at one position.
    std::size_t value_bytes = 0;

    [[nodiscard]] std::size_t all_key_bytes() const { return key_bytes * kv.heads * page_tokens; }
  };

  /// Throws UnsupportedError unless the formats are cache formats whose blocks tile every head.
  CacheLayout(const Program& program, CacheFormats formats);
  /// The same slots, with only the parts that the listed ops use.
  CacheLayout(const Program& program, CacheFormats formats, std::span<const int> ops);

  [[nodiscard]] CacheFormats formats() const { return formats_; }
  /// 0 if the program has no op in the group.
  [[nodiscard]] std::size_t slot_bytes(CacheGroup group) const { return slot_bytes_[group]; }
  /// The longest of the windowed group's windows, or 0.
  [[nodiscard]] int window() const { return window_; }

  /// Of all groups, in the order of their ops.
  [[nodiscard]] std::span<const Part> parts() const { return parts_; }
  /// What they take of one slot.
  [[nodiscard]] std::size_t part_bytes(CacheGroup group) const;
  /// The index in `parts` of what an op uses, or -1 if it keeps nothing.
  [[nodiscard]] int part_of(int op) const { return part_of_.at(op); }

  /// Zeroes what a page holds past its first `tokens`, which may be left from another sequence.
  void clear_tail(CacheGroup group, int tokens, std::span<std::byte> page) const;

 private:
  [[nodiscard]] Part part_for(const OpTraits& traits) const;

  CacheFormats formats_;
  ByGroup<std::size_t> slot_bytes_;
  int window_ = 0;
  std::vector<Part> parts_;
  std::vector<int> part_of_;
};

}  // namespace kamerton
