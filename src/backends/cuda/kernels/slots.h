#pragma once

#include <cstddef>
#include <span>

#include "backends/cuda/runtime.h"
#include "formats/quant/weight_format.h"
#include "program/cache_groups.h"

/// The cache's memory, and the kernels that move whole slots. Each takes all of a slot's layers in
/// one launch.
namespace kamerton::cuda {

inline constexpr int max_head_width = 512;

/// Heads are padded with zeros to a width that the kernels are compiled for.
constexpr int padded_head_width(int width) {
  return width <= 64 ? 64 : width <= 128 ? 128 : width <= 256 ? 256 : max_head_width;
}

/// The same for an entry of a LatentAttention op, whose first elements serve as its values.
inline constexpr int latent_width = 576;
inline constexpr int latent_values = 512;

/// The keys or the values of one Attention op: [page][KV head] of the sheets in cache.cuh.
struct Cache {
  std::byte* data = nullptr;
  WeightFormat format = WeightFormat::f16;
  int sheet_bytes = 0;
  int page_bytes = 0;

  [[nodiscard]] constexpr std::byte* sheet(PageId page, int kv_head = 0) const {
    return data + static_cast<std::size_t>(page) * page_bytes + kv_head * sheet_bytes;
  }
};

/// One op's keys, values or state, for every slot of its group.
struct SlotArray {
  std::byte* data = nullptr;
  std::size_t slot_bytes = 0;  ///< A multiple of 4.
};

/// `arrays` is in the device's memory.
void copy_slots(Stream& stream, std::span<const SlotArray> arrays,
                std::span<const SlotCopy> copies);

/// Where a Cache's share of a page lies in a buffer, as [KV head][token][head_width] in GGUF
/// blocks.
struct PortableCache {
  Cache cache;
  int kv_heads = 0;
  int head_width = 0;
  std::size_t offset = 0;
};

struct PageConversion {
  const PortableCache* caches = nullptr;  ///< In the device's memory. All have one padded width.
  int count = 0;
  int padded_width = 0;
  int most_kv_heads = 0;
};

enum class Conversion { to_portable, from_portable };

void convert_page(Stream& stream, const PageConversion& caches, Conversion direction, PageId page,
                  std::byte* portable);

}  // namespace kamerton::cuda
