#pragma once

#include <type_traits>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/piece.cuh"

/// A sheet holds one KV head's keys or values for one page, in pieces of eight elements: 16 bytes
/// as halves, 8 as Q8_0 or 4 as Q4_0.
///
/// Pieces are ordered [slice of 64 elements][token][piece ^ token % 8]. As halves, that is the
/// swizzle that tensor cores read from shared memory without bank conflicts, so a sheet gets there
/// by a straight copy. A quantised sheet ends with [token][block of 32] scales.
namespace kamerton::cuda {

/// Where a piece lies among `tokens` tokens, counted in pieces.
__device__ inline int swizzled_index(int token, int piece, int tokens = page_tokens) {
  return (piece / 8 * tokens + token) * 8 + ((piece ^ token) & 7);
}

/// Four 8 x 8 matrices from 16 swizzled rows and two pieces: down the rows first, or along them.
template <int Rows, bool DownFirst>
__device__ const std::byte* matrix_row(const std::byte* shared, int first_row, int first_piece) {
  const int matrix = lane_index() / 8;
  const int row = first_row + lane_index() % 8 + (DownFirst ? matrix % 2 : matrix / 2) * 8;
  return shared +
         swizzled_index(row, first_piece + (DownFirst ? matrix / 2 : matrix % 2), Rows) * 16;
}

/// A piece as stored: four pairs of halves, or codes from x on and the bits of their scale in z.
using StoredPiece = uint4;

struct StoredPair {
  uint4 codes;
  uint32_t scale;

  __device__ StoredPiece piece(bool second, WeightFormat format) const {
    const uint32_t other = format == WeightFormat::q8_0 ? codes.z : codes.y;
    return {second ? other : codes.x, second ? codes.w : codes.y, scale, 0};
  }
};

/// Rounds a piece as GGUF's encoders do. Four neighbouring lanes hold a block, and the whole warp
/// must call it, though lanes may differ in format.
template <bool Quantized>
__device__ StoredPiece encode(const Piece& piece, WeightFormat format) {
  if constexpr (!Quantized) {
    return piece.to_halves();
  }
  float extreme = 0;  // The first value of the largest magnitude.
#pragma unroll
  for (const float value : piece.values) {
    extreme = fabsf(value) > fabsf(extreme) ? value : extreme;
  }
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const float other = __shfl_xor_sync(all_lanes, extreme, distance);
    const bool earlier = (lane_index() & distance) != 0;
    if (fabsf(other) > fabsf(extreme) || (earlier && fabsf(other) == fabsf(extreme))) {
      extreme = other;
    }
  }
  if (format == WeightFormat::f16) {
    return piece.to_halves();
  }
  const bool bytes = format == WeightFormat::q8_0;
  const float scale = bytes ? fabsf(extreme) / 127 : extreme / -8;
  const float factor = scale != 0 ? 1 / scale : 0;
  int codes[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float value = __fmul_rn(piece.values[i], factor);
    codes[i] = bytes ? static_cast<int>(roundf(value)) : min(15, static_cast<int>(value + 8.5F));
  }
  const uint32_t low = pack_bytes(codes[0], codes[1], codes[2], codes[3]);
  const uint32_t high = pack_bytes(codes[4], codes[5], codes[6], codes[7]);
  return {bytes ? low : low | high << 4, high, __half_as_ushort(__float2half_rn(scale)), 0};
}

/// A stored piece as four pairs of halves.
template <bool Quantized>
__device__ uint4 decode(const StoredPiece& stored, WeightFormat format) {
  if (!Quantized || format == WeightFormat::f16) {
    return stored;
  }
  const bool bytes = format == WeightFormat::q8_0;
  const uint32_t low = bytes ? stored.x ^ 0x80808080U : stored.x & 0x0F0F0F0FU;
  const uint32_t high = bytes ? stored.y ^ 0x80808080U : stored.x >> 4 & 0x0F0F0F0FU;
  // Under the exponent byte 0x64, a code is the half 1024 + code.
  const __half2 origin = __float2half2_rn(bytes ? 1024 + 128 : 1024 + 8);
  const __half2 scale = __low2half2(as_halves(stored.z));
  const auto convert = [&](uint32_t codes, uint32_t selector) {
    return as_word(__hmul2(__hsub2(as_halves(__byte_perm(codes, 0x64, selector)), origin), scale));
  };
  return {convert(low, 0x4140), convert(low, 0x4342), convert(high, 0x4140), convert(high, 0x4342)};
}

/// `Quantized` may be false only if the format is f16.
template <int Width, bool Quantized>
class Sheet {
 public:
  __device__ Sheet(const Cache& cache, PageId page, int kv_head)
      : data_(cache.sheet(page, kv_head)), format_(Quantized ? cache.format : WeightFormat::f16) {}

  __device__ StoredPiece load(int token, int piece) const {
    const int index = swizzled_index(token, piece);
    if (format_ == WeightFormat::f16) {
      return __ldcs(&at<uint4>(data_, index * 16));
    }
    const uint2 codes = format_ == WeightFormat::q8_0 ? at<uint2>(data_, index * 8)
                                                      : uint2{at<uint32_t>(data_, index * 4)};
    return {codes.x, codes.y, scale(token, piece), 0};
  }

  __device__ void store(int token, int piece, const StoredPiece& stored) const {
    const int index = swizzled_index(token, piece);
    if (format_ == WeightFormat::f16) {
      at<uint4>(data_, index * 16) = stored;
      return;
    }
    if (format_ == WeightFormat::q8_0) {
      at<uint2>(data_, index * 8) = {stored.x, stored.y};
    } else {
      at<uint32_t>(data_, index * 4) = stored.x;
    }
    if (piece % 4 == 0) {
      scale(token, piece) = static_cast<std::uint16_t>(stored.z);
    }
  }

  [[nodiscard]] __device__ WeightFormat format() const { return format_; }
  [[nodiscard]] __device__ bool holds_halves() const { return format_ == WeightFormat::f16; }

  /// `Threads` threads start to copy `Tokens` tokens of halves into shared memory.
  template <int Tokens, int Threads>
  __device__ void request_halves(std::byte* shared, int first_token) const {
#pragma unroll
    for (int round = 0; round < Tokens * Width / 8 / Threads; ++round) {
      const int slice = round * Threads / (Tokens * 8);
      const int place = round * Threads % (Tokens * 8) + threadIdx.x;
      copy_16_bytes(shared + (slice * Tokens * 8 + place) * 16,
                    data_ + ((slice * page_tokens + first_token) * 8 + place) * 16);
    }
  }

  /// The codes of two quantised pieces that lie side by side, and so belong to one block: pair
  /// number `pair` of a token's four in a slice.
  __device__ StoredPair load_pair(int slice, int token, int pair) const {
    const int index = (slice * page_tokens + token) * 4 + pair;
    const uint32_t factor = scale(token, slice * 8 + ((2 * pair ^ token) & 7));
    if (format_ == WeightFormat::q8_0) {
      return {at<uint4>(data_, index * 16), factor};
    }
    const uint2 codes = at<uint2>(data_, index * 8);
    return {{codes.x, codes.y, 0, 0}, factor};
  }

 private:
  __device__ std::uint16_t& scale(int token, int piece) const {
    const int codes = page_tokens * (format_ == WeightFormat::q8_0 ? Width : Width / 2);
    return at<std::uint16_t>(data_, codes + (token * Width / 32 + piece / 4) * 2);
  }

  std::byte* data_;
  WeightFormat format_;
};

/// A thread's share in bringing `Tokens` quantised tokens into shared memory as swizzled halves, or
/// one of `Parts` equal parts of them. Between the two calls the codes are on their way to
/// registers, so other work hides their latency.
template <int Width, int Tokens, int Threads, int Parts = 1>
class SheetDecoder {
 public:
  __device__ void fetch(const Sheet<Width, true>& sheet, int first_token, int part = 0) {
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int first = (part * rounds + round) * Threads;
      const unsigned own = threadIdx.x % Threads;
      const int slice = first / slice_pairs + own / slice_pairs;
      const int place = first % slice_pairs + own % slice_pairs;
      pairs_[round] = sheet.load_pair(slice, first_token + place / 4, place % 4);
    }
  }

  __device__ void store(std::byte* shared, WeightFormat format, int part = 0) const {
    if (format == WeightFormat::q8_0) {
      store_as<WeightFormat::q8_0>(shared, part);
    } else {
      store_as<WeightFormat::q4_0>(shared, part);
    }
  }

 private:
  static constexpr int slice_pairs = Tokens * 4;
  static constexpr int rounds = Width / 64 * slice_pairs / Threads / Parts;
  static_assert(rounds > 0 && (slice_pairs % Threads == 0 || Threads % slice_pairs == 0));

  template <WeightFormat Format>
  __device__ void store_as(std::byte* shared, int part) const {
    // Odd tokens start with the second piece, which spreads the stores over all the banks.
    const bool odd = (threadIdx.x & 4) != 0;
#pragma unroll
    for (int i = 0; i < 2 * rounds; ++i) {
      const int pair = (part * rounds + i / 2) * Threads + threadIdx.x % Threads;
      const bool second = odd != (i % 2 != 0);
      at<uint4>(shared, pair * 32 + (second ? 16 : 0)) =
          decode<true>(pairs_[i / 2].piece(second, Format), Format);
    }
  }

  StoredPair pairs_[rounds];
};

/// Calls `function.operator()<Width, Quantized>()` for a layer's kind of sheet.
template <typename Function>
void with_sheet_kind(const AttentionLayer& layer, const Function& function) {
  const auto with_width = [&]<int Width>(std::integral_constant<int, Width>) {
    if (layer.quantized()) {
      function.template operator()<Width, true>();
    } else {
      function.template operator()<Width, false>();
    }
  };
  switch (padded_head_width(layer.head_width)) {
    case 64:
      return with_width(std::integral_constant<int, 64>{});
    case 128:
      return with_width(std::integral_constant<int, 128>{});
    case 256:
      return with_width(std::integral_constant<int, 256>{});
    default:
      return with_width(std::integral_constant<int, max_head_width>{});
  }
}

/// The same for a layer that is not wide.
template <typename Function>
void with_narrow_sheet_kind(const AttentionLayer& layer, const Function& function) {
  with_sheet_kind(layer, [&]<int Width, bool Quantized>() {
    if constexpr (warps_per_head(Width) == 1) {
      function.template operator()<Width, Quantized>();
    }
  });
}

}  // namespace kamerton::cuda
