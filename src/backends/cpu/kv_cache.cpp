#include "backends/cpu/kv_cache.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"
#include "formats/quant/encode.h"

namespace kamerton::cpu {

namespace {

void encode(const Kernels& kernels, WeightFormat format, std::span<const float> row,
            std::span<std::byte> bytes) {
  if (format == WeightFormat::f16) {
    kernels.round_to_halves(row.data(), static_cast<int>(row.size()), bytes.data());
  } else {
    encode_weights(format, row, bytes);
  }
}

/// Copies `size` bytes at each of `count` places, `stride` apart on both sides. Small powers of two
/// are single moves.
template <std::size_t Size = 16>
void copy_strided(const std::byte* from, std::byte* to, std::size_t size, std::size_t count,
                  std::size_t stride) {
  if constexpr (Size > 0) {
    if (size != Size) {
      copy_strided<Size / 2>(from, to, size, count, stride);
      return;
    }
  }
  for (std::size_t offset = 0; offset < count * stride; offset += stride) {
    std::memcpy(to + offset, from + offset, Size > 0 ? Size : size);
  }
}

/// Calls `copy(offset in the GGUF row, address in the cache, bytes)` for each part of a token's
/// key.
void for_key_parts(WeightFormat format, std::size_t key_bytes, std::byte* keys, int token,
                   const auto& copy) {
  if (format == WeightFormat::f16) {
    // Blocks of one value are so many that they need a loop of their own.
#pragma GCC unroll 8
    for (std::size_t offset = 0; offset < key_bytes; offset += sizeof(Half)) {
      copy(offset, keys + offset * page_tokens + token * sizeof(Half), sizeof(Half));
    }
    return;
  }
  const std::size_t block_bytes = format_info(format).block_bytes;
  for (std::size_t block = 0; block < key_bytes; block += block_bytes) {
    copy(block, keys + block * page_tokens + token * sizeof(Half), sizeof(Half));
    for (std::size_t offset = block + sizeof(Half); offset < block + block_bytes; ++offset) {
      copy(offset, keys + offset * page_tokens + token, 1);
    }
  }
}

}  // namespace

KvCache::KvCache(const CacheLayout& layout, CacheGroup group, int pages)
    : formats_(layout.formats()), group_(group), pages_(pages) {
  for (const CacheLayout::Part& part : layout.parts()) {
    Layer& layer = layers_.emplace_back();
    if (part.group == group) {
      const bool both = part.kv.has_values;
      const WeightFormat format = both ? formats_.values : formats_.keys;
      layer = {.offset = page_bytes_,
               .portable_offset = part.offset,
               .heads = part.kv.heads,
               .head_width = part.kv.head_width,
               .key_bytes = both ? part.key_bytes : 0,
               .value_bytes = both ? part.value_bytes : part.key_bytes,
               .value_stride = packed_bytes(format, round_up(part.kv.head_width, panel_rows)),
               .value_format = format};
      page_bytes_ += head_bytes(static_cast<int>(layers_.size()) - 1) * layer.heads;
    }
  }
}

std::size_t KvCache::head_bytes(int layer) const {
  return (layers_[layer].key_bytes + layers_[layer].value_stride) * page_tokens;
}

void KvCache::allocate(bool lock_memory) {
  if (bytes() > 0) {
    // The spare line lets kernels load a whole vector at the last block's scale.
    memory_ = HostBuffer(bytes() + cache_line_bytes, "KV cache", lock_memory);
  }
}

std::byte* KvCache::page_at(PageId page) const {
  KAMERTON_ASSERT(page >= 0 && page < pages_);
  return memory_.data() + page * page_bytes_;
}

std::byte* KvCache::keys_at(Slot slot) const {
  return page_at(slot.page) + layers_[slot.layer].offset + head_bytes(slot.layer) * slot.head;
}

std::byte* KvCache::value_at(Slot slot) const {
  const Layer& layer = layers_[slot.layer];
  return keys_at(slot) + layer.key_bytes * page_tokens + layer.value_stride * slot.token;
}

CacheView KvCache::view(int layer, int head) const {
  return view_of(layer, keys_at({layer, head}));
}

CacheView KvCache::view_of(int layer, const std::byte* page) const {
  const Layer& own = layers_[layer];
  return {.keys = own.key_bytes > 0 ? page : nullptr,
          .values = page + own.key_bytes * page_tokens,
          .page_stride = page_bytes_,
          .formats = {formats_.keys, own.value_format},
          .head_width = own.head_width,
          .padded_width = round_up(own.head_width, panel_rows),
          .row_bytes = own.value_stride};
}

void KvCache::for_page_parts(PageId page, const auto& copy) const {
  for (int index = 0; index < std::ssize(layers_); ++index) {
    const Layer& layer = layers_[index];
    const int rows = layer.heads * page_tokens;
    const std::size_t start = layer.portable_offset;
    for (int row = 0; row < rows; ++row) {
      const Slot slot{index, row / page_tokens, page, row % page_tokens};
      for_key_parts(formats_.keys, layer.key_bytes, keys_at(slot), slot.token,
                    [&](std::size_t offset, std::byte* cached, std::size_t size) {
                      copy(start + row * layer.key_bytes + offset, cached, size);
                    });
      copy(start + rows * layer.key_bytes + row * layer.value_bytes, value_at(slot),
           layer.value_bytes);
    }
  }
}

void KvCache::write(const Kernels& kernels, Slot first, int tokens, Rows keys, Rows values,
                    std::byte* scratch) {
  const Layer& layer = layers_[first.layer];
  const auto width = static_cast<std::size_t>(layer.head_width);
  std::byte* cached_keys = keys_at(first);
  std::byte* cached_values = value_at(first);
  for (int index = 0; index < tokens; ++index) {
    encode(kernels, layer.value_format, {values[index], width},
           {cached_values + index * layer.value_stride, layer.value_bytes});
  }
  const int done =
      formats_.keys != WeightFormat::f16
          ? 0
          : kernels.transpose_to_halves(keys.first, keys.width, tokens, layer.head_width,
                                        cached_keys + first.token * sizeof(Half));
  for (int index = done; index < tokens; ++index) {
    encode(kernels, formats_.keys, {keys[index], width}, {scratch, layer.key_bytes});
    for_key_parts(formats_.keys, layer.key_bytes, cached_keys, first.token + index,
                  [scratch](std::size_t offset, std::byte* cached, std::size_t size) {
                    std::memcpy(cached, scratch + offset, size);
                  });
  }
}

void KvCache::write_row(const Kernels& kernels, Slot slot, std::span<const float> row) {
  const Layer& layer = layers_[slot.layer];
  encode(kernels, layer.value_format, row, {value_at(slot), layer.value_bytes});
}

void KvCache::read_row(Slot slot, std::span<float> row) const {
  const Layer& layer = layers_[slot.layer];
  decode_weights(layer.value_format, {value_at(slot), layer.value_bytes}, row);
}

void KvCache::gather(Slot from, int tokens, std::byte* page, int to) const {
  const Layer& layer = layers_[from.layer];
  const std::byte* keys = keys_at(from);
  const std::size_t block_bytes = format_info(formats_.keys).block_bytes;
  const std::size_t blocks = layer.key_bytes / block_bytes;
  copy_strided(keys + from.token * sizeof(Half), page + to * sizeof(Half), tokens * sizeof(Half),
               blocks, block_bytes * page_tokens);
  for (std::size_t block = 0; block_bytes > sizeof(Half) && block < blocks; ++block) {
    const std::size_t start = (block * block_bytes + sizeof(Half)) * page_tokens;
    copy_strided(keys + start + from.token, page + start + to, tokens, block_bytes - sizeof(Half),
                 page_tokens);
  }
  std::copy_n(value_at(from), tokens * layer.value_stride,
              page + layer.key_bytes * page_tokens + to * layer.value_stride);
}

void KvCache::copy_page(SlotCopy copy) {
  std::copy_n(page_at(copy.from), page_bytes_, page_at(copy.to));
}

void KvCache::export_page(PageId page, std::span<std::byte> bytes) const {
  for_page_parts(page, [&](std::size_t offset, std::byte* cached, std::size_t size) {
    std::memcpy(&bytes[offset], cached, size);
  });
}

void KvCache::import_page(PageId page, std::span<const std::byte> bytes) {
  for_page_parts(page, [&](std::size_t offset, std::byte* cached, std::size_t size) {
    std::memcpy(cached, &bytes[offset], size);
  });
}

}  // namespace kamerton::cpu
