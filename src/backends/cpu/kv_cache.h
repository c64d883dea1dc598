#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/cpu/operation.h"
#include "backends/cpu/system/host_buffer.h"
#include "program/cache_layout.h"

namespace kamerton::cpu {

/// One group's pages, as [page][layer][KV head], keys then values. A *layer* is one of the layout's
/// parts, and has its number.
///
/// Values are [page_tokens] rows of GGUF blocks, each padded to whole panels. Keys are the same
/// rows transposed, so that a vector holds one part of many tokens: each f16 value, each block's
/// scale and each of its other bytes is followed by that of the next token. A part that has no
/// values keeps its keys as if they were values, and only so.
class KvCache {
 public:
  struct Slot {
    int layer = 0;
    int head = 0;
    PageId page = 0;
    int token = 0;  ///< Within the page.
  };

  /// Of the only head of a part in the full group.
  static Slot slot_of(int layer, const Segment& segment, int position) {
    return {layer, 0, segment.pages[position / page_tokens], position % page_tokens};
  }

  KvCache(const CacheLayout& layout, CacheGroup group, int pages);

  [[nodiscard]] CacheFormats formats() const { return formats_; }
  [[nodiscard]] CacheGroup group() const { return group_; }
  [[nodiscard]] std::size_t bytes() const { return page_bytes_ * pages_; }
  void allocate(bool lock_memory);

  [[nodiscard]] CacheView view(int layer, int head) const;
  /// Rounds and stores one head of consecutive tokens in one page. `scratch` is as large as a key.
  void write(const Kernels& kernels, Slot first, int tokens, Rows keys, Rows values,
             std::byte* scratch);
  /// The same for one token, and its inverse, in a part that has no values.
  void write_row(const Kernels& kernels, Slot slot, std::span<const float> row);
  void read_row(Slot slot, std::span<float> row) const;

  /// Of one head's part of a page.
  [[nodiscard]] std::size_t head_bytes(int layer) const;
  /// Copies `tokens` from `from` on into `page`, which is such a part, from its token `to` on.
  void gather(Slot from, int tokens, std::byte* page, int to) const;
  /// That part, as page 0.
  [[nodiscard]] CacheView view_of(int layer, const std::byte* page) const;

  void copy_page(SlotCopy copy);
  void export_page(PageId page, std::span<std::byte> bytes) const;
  void import_page(PageId page, std::span<const std::byte> bytes);

 private:
  struct Layer {
    std::size_t offset = 0;
    std::size_t portable_offset = 0;
    int heads = 0;  ///< 0 for a part of another group.
    int head_width = 0;
    std::size_t key_bytes = 0;  ///< Of one token.
    std::size_t value_bytes = 0;
    std::size_t value_stride = 0;
    WeightFormat value_format = WeightFormat::f16;
  };

  [[nodiscard]] std::byte* page_at(PageId page) const;
  [[nodiscard]] std::byte* keys_at(Slot slot) const;
  [[nodiscard]] std::byte* value_at(Slot slot) const;

  /// Calls `copy(offset in the device-neutral layout, address in the cache, bytes)` for each part
  /// of a page.
  void for_page_parts(PageId page, const auto& copy) const;

  CacheFormats formats_;
  CacheGroup group_;
  int pages_;
  std::vector<Layer> layers_;
  std::size_t page_bytes_ = 0;
  HostBuffer memory_;
};

}  // namespace kamerton::cpu
