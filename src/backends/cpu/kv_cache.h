#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/system/host_buffer.h"

namespace kamerton::cpu {

/// The pages of every Attention op (here, *layer*) of a stage, as [page][layer][KV head], keys then
/// values.
///
/// Values are [page_tokens] rows of GGUF blocks, each padded to whole panels. Keys are the same
/// rows transposed, so that a vector holds one part of many tokens: each f16 value, each block's
/// scale and each of its other bytes is followed by that of the next token.
class KvCache {
 public:
  struct Slot {
    int layer = 0;
    int head = 0;
    PageId page = 0;
    int token = 0;  ///< Within the page.
  };

  KvCache(CacheFormats formats, int pages) : formats_(formats), pages_(pages) {}

  /// Returns the layer's number, which ops that share a cache have in common. Every layer is added
  /// before `allocate`.
  int add_layer(const AttentionOp& op);
  [[nodiscard]] std::size_t bytes() const { return page_bytes_ * pages_; }
  void allocate(bool lock_memory);

  [[nodiscard]] CacheView view(int layer, int head) const;
  /// Rounds and stores one head of one token. `scratch` is as large as `key`.
  void write(Slot slot, std::span<const float> key, std::span<const float> value,
             std::byte* scratch);

  void copy_page(PageId from, PageId to);
  void export_page(PageId page, std::span<std::byte> bytes) const;
  void import_page(PageId page, std::span<const std::byte> bytes);

 private:
  struct Layer {
    std::size_t offset = 0;
    int heads = 0;
    int head_width = 0;
    std::size_t key_bytes = 0;  ///< Of one token.
    std::size_t value_bytes = 0;
    std::size_t value_stride = 0;
    std::optional<int> shared_cache;
  };

  [[nodiscard]] std::byte* page_at(PageId page) const;
  [[nodiscard]] std::byte* keys_at(Slot slot) const;
  [[nodiscard]] std::byte* value_at(Slot slot) const;

  /// Calls `copy(offset in the GGUF row, address in the cache, bytes)` for each part of a key.
  void for_key_parts(Slot slot, const auto& copy) const;
  /// The same, for each part of a page in the device-neutral layout, which is `bytes` long.
  void for_page_parts(PageId page, std::size_t bytes, const auto& copy) const;

  CacheFormats formats_;
  int pages_;
  std::vector<Layer> layers_;
  std::size_t page_bytes_ = 0;
  std::size_t portable_bytes_ = 0;
  HostBuffer memory_;
};

}  // namespace kamerton::cpu
