#include <algorithm>
#include <array>

#include "backends/cuda/kernels/cache.cuh"
#include "backends/cuda/kernels/slots.h"

namespace kamerton::cuda {
namespace {

constexpr int copy_threads = 256;
/// Enough that a single state, of a few dozen arrays, keeps every multiprocessor busy.
constexpr int blocks_per_array = 16;
constexpr int copies_per_launch = 64;

struct CopyArguments {
  const SlotArray* arrays;
  std::array<SlotCopy, copies_per_launch> copies;
};

template <typename Unit>
__device__ void copy_units(const SlotArray& array, SlotCopy copy) {
  const auto* from = reinterpret_cast<const Unit*>(array.data + copy.from * array.slot_bytes);
  auto* to = reinterpret_cast<Unit*>(array.data + copy.to * array.slot_bytes);
#pragma unroll 4
  for (std::size_t index = blockIdx.x * copy_threads + threadIdx.x;
       index < array.slot_bytes / sizeof(Unit); index += blocks_per_array * copy_threads) {
    to[index] = __ldcs(from + index);
  }
}

/// A row of blocks takes one array of one copy.
__global__ void copy_kernel(const __grid_constant__ CopyArguments arguments) {
  const SlotArray array = arguments.arrays[blockIdx.y];
  if (array.slot_bytes % sizeof(uint4) == 0) {
    copy_units<uint4>(array, arguments.copies[blockIdx.z]);
  } else {
    copy_units<uint32_t>(array, arguments.copies[blockIdx.z]);
  }
}

struct ConvertArguments {
  const PortableCache* caches;
  PageId page;
  std::byte* portable;
  bool exporting;
};

/// Calls `pair(stored, portable)` with each 16-bit unit that a block of 32 has in both layouts.
/// Q4_0 differs by the order of its nibbles too, which `reorder_nibbles` sees to.
template <typename Function>
__device__ void pair_units(StoredPiece (&pieces)[4], std::uint16_t* row, int block, int head_width,
                           WeightFormat format, const Function& pair) {
  const auto unit = [&](int piece, int index) -> std::uint16_t& {
    return reinterpret_cast<std::uint16_t*>(&pieces[piece])[index];
  };
  if (format == WeightFormat::f16) {
    for (int i = 0; i < min(32, head_width - block * 32); ++i) {
      pair(unit(i / 8, i % 8), row[block * 32 + i]);
    }
  } else if (block * 32 < head_width) {
    const int units = format == WeightFormat::q8_0 ? 4 : 2;
    std::uint16_t* portable = row + block * (1 + 4 * units);
    pair(unit(0, 4), portable[0]);
    for (int i = 0; i < 4 * units; ++i) {
      pair(unit(i / units, i % units), portable[1 + i]);
    }
  }
}

/// A stored piece pairs elements i and i + 4 in a byte, and a GGUF block elements i and i + 16.
__device__ void reorder_nibbles(StoredPiece (&pieces)[4], bool exporting) {
  uint32_t words[4] = {};
  for (int run = 0; run < 8; ++run) {
    const int2 stored = {run / 2, run % 2 * 4};
    const int2 portable = {run % 4, run / 4 * 4};
    const int2 from = exporting ? stored : portable;
    const int2 to = exporting ? portable : stored;
    words[to.x] |= (pieces[from.x].x >> from.y & 0x0F0F0F0FU) << to.y;
  }
  for (int i = 0; i < 4; ++i) {
    pieces[i].x = words[i];
  }
}

constexpr int converted_tokens = 32;

/// A block takes some tokens of one KV head of one cache, and a thread one token's block of 32.
template <int Width>
__global__ void convert_kernel(const ConvertArguments arguments) {
  const auto& [caches, page, buffer, exporting] = arguments;
  const auto [cache, kv_heads, head_width, offset] = caches[blockIdx.y];
  if (blockIdx.x >= kv_heads) {
    return;
  }
  std::byte* portable = buffer + offset;
  const Sheet<Width, true> sheet(cache, page, blockIdx.x);
  const int token = blockIdx.z * converted_tokens + threadIdx.x % converted_tokens;
  const int block = threadIdx.x / converted_tokens;
  const bool nibbles = cache.format == WeightFormat::q4_0;
  const int row_units =
      cache.format == WeightFormat::f16 ? head_width : head_width / 32 * (nibbles ? 9 : 17);
  auto* row =
      reinterpret_cast<std::uint16_t*>(portable) + (blockIdx.x * page_tokens + token) * row_units;

  StoredPiece pieces[4] = {};
  if (!exporting) {
    pair_units(pieces, row, block, head_width, cache.format,
               [](auto& to, auto from) { to = from; });
  }
  for (int i = 0; exporting && i < 4; ++i) {
    pieces[i] = sheet.load(token, block * 4 + i);
  }
  if (nibbles) {
    reorder_nibbles(pieces, exporting);
  }
  for (int i = 0; !exporting && i < 4; ++i) {
    sheet.store(token, block * 4 + i, pieces[i]);
  }
  if (exporting) {
    pair_units(pieces, row, block, head_width, cache.format,
               [](auto from, auto& to) { to = from; });
  }
}

}  // namespace

void copy_slots(Stream& stream, std::span<const SlotArray> arrays,
                std::span<const SlotCopy> copies) {
  while (!copies.empty() && !arrays.empty()) {
    const std::size_t count = std::min<std::size_t>(copies.size(), copies_per_launch);
    CopyArguments arguments{arrays.data()};
    std::copy_n(copies.begin(), count, arguments.copies.begin());
    stream.fence();
    stream.launch(copy_kernel, {dim3(blocks_per_array, arrays.size(), count), copy_threads},
                  arguments);
    copies = copies.subspan(count);
  }
  stream.fence();
}

void convert_page(Stream& stream, const PageConversion& caches, Conversion direction, PageId page,
                  std::byte* portable) {
  const int width = caches.padded_width;
  stream.fence();
  stream.launch(width == 64             ? convert_kernel<64>
                : width == 128          ? convert_kernel<128>
                : width == 256          ? convert_kernel<256>
                : width == latent_width ? convert_kernel<latent_width>
                                        : convert_kernel<max_head_width>,
                {dim3(caches.most_kv_heads, caches.count, page_tokens / converted_tokens),
                 converted_tokens * width / 32},
                {caches.caches, page, portable, direction == Conversion::to_portable});
}

}  // namespace kamerton::cuda
