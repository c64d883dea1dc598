#pragma once

#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "backends/cuda/kernels/limits.h"
#include "backends/cuda/runtime.h"
#include "base/arithmetic.h"

/// The PTX instructions that the kernels use, each with its stand-in for older cards, so that a
/// kernel is written once.
namespace kamerton::cuda {

using std::uint32_t;

inline constexpr int warp_size = 32;
inline constexpr uint32_t all_lanes = 0xFFFFFFFFU;
inline constexpr uint32_t byte_ones = 0x01010101U;

__device__ inline int lane_index() {
  return static_cast<int>(threadIdx.x % warp_size);
}

/// The whole warp must call it. The shuffle tells the compiler that the lanes agree, so what
/// follows from the index stays in uniform registers and its branches do not diverge.
__device__ inline int warp_index() {
  return __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warp_size), 0);
}

template <typename Value>
__device__ inline const Value& at(const std::byte* bytes, int offset) {
  return *reinterpret_cast<const Value*>(bytes + offset);
}

template <typename Value>
__device__ inline Value& at(std::byte* bytes, int offset) {
  return *reinterpret_cast<Value*>(bytes + offset);
}

/// Word `index` of a vector; the index must be known at compile time.
__device__ inline uint32_t word_of(const uint4& vector, int index) {
  return index == 0 ? vector.x : index == 1 ? vector.y : index == 2 ? vector.z : vector.w;
}

__device__ inline __half2 as_halves(uint32_t word) {
  return reinterpret_cast<const __half2&>(word);
}

__device__ inline uint32_t as_word(__half2 halves) {
  return reinterpret_cast<const uint32_t&>(halves);
}

__device__ inline uint32_t pack_halves(float low, float high) {
  return as_word(__floats2half2_rn(low, high));
}

__device__ inline uint32_t pack_bytes(int first, int second, int third, int fourth) {
  return __byte_perm(__byte_perm(first, second, 0x40), __byte_perm(third, fourth, 0x40), 0x5410);
}

/// (word & mask) ^ flips. Given two constants, the compiler would take two instructions.
__device__ inline uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
}

/// With a branch, the compiler would move the value's whole computation into it, and a run of such
/// stores would no longer overlap.
__device__ inline void store_if(bool wanted, float* global, float value) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p st.global.f32 [%0], %1;\n}" ::"l"(global),
      "f"(value), "r"(static_cast<int>(wanted))
      : "memory");
}

/// (biased - bias) * factor, rounded once, where the bias times the factor is exact.
__device__ inline float scale_biased(float biased, float bias, float factor) {
#ifdef KAMERTON_MAY_LOSE_FMA
  return (biased - bias) * factor;
#else
  return fmaf(biased, factor, -bias * factor);
#endif
}

__device__ inline float fast_sigmoid(float x) {
  return __fdividef(1, 1 + __expf(-x));
}

__device__ inline float fast_exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// Reductions over aligned runs of `Lanes` lanes. Every lane gets the result.

template <int Lanes = warp_size, typename Value>
__device__ inline Value lanes_sum(Value value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(all_lanes, value, distance);
  }
  return value;
}

template <int Lanes = warp_size, typename Value>
__device__ inline Value lanes_max(Value value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(all_lanes, value, distance));
  }
  return value;
}

__device__ inline int warp_max(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(all_lanes, value);
#else
  return lanes_max(value);
#endif
}

// Dependent launch: see Stream.

/// Lets the next kernel start, once every block of this one has called it.
__device__ inline void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits until the previous kernel has finished and its writes are visible.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Whether this is the last of `blocks` blocks to get here. If so, it sees all their earlier
/// writes, and the counter is zero again. The whole block must call it.
__device__ inline bool arrived_last(uint32_t& counter, uint32_t blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(&counter, blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_or(last) != 0;
}

// Whoever within the scope sees a flag's new value also sees what was written before that.

enum class Scope { device, system };

template <Scope Within>
__device__ uint32_t load_flag(const uint32_t* flag) {
  uint32_t value;
  if constexpr (Within == Scope::system) {
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  } else {
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  }
  return value;
}

template <Scope Within>
__device__ void store_flag(uint32_t* flag, uint32_t value) {
  if constexpr (Within == Scope::system) {
    asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
  } else {
    asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
  }
}

/// Whether bytes will be read again. L2 gives up the others first, so weights that stream through
/// it do not push out activations, code and prefetched weights.
enum class Reuse { likely, none };

__device__ inline std::uint64_t cache_policy(Reuse reuse) {
  std::uint64_t policy = 0;
#if __CUDA_ARCH__ >= 800
  if (reuse == Reuse::none) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
#endif
  return policy;
}

// Asynchronous copies from global to shared memory. Before sm_80 they are ordinary copies.

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// An offset that is part of the instruction costs no register.
template <int Offset = 0>
__device__ inline void copy_16_bytes(std::byte* shared, const std::byte* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0 + %2], [%1 + %2], 16;" ::"r"(shared_address(shared)),
               "l"(global), "n"(Offset)
               : "memory");
#else
  at<uint4>(shared, Offset) = __ldcg(&at<uint4>(global, Offset));
#endif
}

/// The same for bytes that are read once.
__device__ inline void stream_16_bytes(std::byte* shared, const std::byte* global) {
  // For sm_90, CUDA 13.0 can assemble this with the hint into an illegal instruction.
#if __CUDA_ARCH__ >= 900
  copy_16_bytes(shared, global);
#elif __CUDA_ARCH__ >= 800
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
      "l"(global), "l"(cache_policy(Reuse::none))
      : "memory");
#else
  at<uint4>(shared, 0) = __ldcs(reinterpret_cast<const uint4*>(global));
#endif
}

/// `Threads` threads, of which this is number `thread`, copy `Bytes` bytes between them.
template <int Bytes, int Threads, int Offset = 0>
__device__ inline void copy_together(std::byte* shared, const std::byte* global, int thread) {
  if constexpr (Offset < Bytes) {
    if (Offset + Threads * 16 <= Bytes || Offset + thread * 16 < Bytes) {
      copy_16_bytes<Offset>(shared + thread * 16, global + thread * 16);
    }
    copy_together<Bytes, Threads, Offset + Threads * 16>(shared, global, thread);
  }
}

/// Closes this thread's current group of copies.
__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits until at most `pending` of this thread's groups are in flight.
template <int Most = max_copy_stages - 1>
__device__ inline void await_copies(int pending = 0) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Most > 0) {
    if (pending < Most) {
      await_copies<Most - 1>(pending);
      return;
    }
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(Most) : "memory");
#endif
}

/// A warp asks for a run of bytes, a multiple of 16, to be brought into L2.
__device__ inline void prefetch_to_l2(const std::byte* global, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (lane_index() == 0 && bytes > 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
  }
#else
  for (int offset = lane_index() * 128; offset < bytes; offset += warp_size * 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(global + offset));
  }
#endif
}

/// One of `warps` warps asks for its share of a Lookahead.
__device__ inline void prefetch_share(const Lookahead& lookahead, int warp, int warps) {
  for (int stripe = warp; stripe < Lookahead::stripes && lookahead.bytes > 0; stripe += warps) {
    prefetch_to_l2(lookahead.data + stripe * lookahead.stride, lookahead.bytes);
  }
}

// Tensor cores. Lane 4g + t holds parts of rows g and g + 8 of A and of the sums, and of column g
// of B. Its sums are columns 2t and 2t + 1 of row g, then of row g + 8.

/// Loads four 8 x 16-byte matrices; lane 8m + r names row r of matrix m.
__device__ inline uint4 load_matrices(const std::byte* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

__device__ inline uint4 load_matrices_transposed(const std::byte* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

/// sums (16 x 8) += a (16 x 8 halves) * b (8 x 8 halves).
__device__ inline void multiply_halves(float (&sums)[4], uint32_t upper, uint32_t lower,
                                       uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper), "r"(lower), "r"(b));
}

/// The same over 16 columns of a.
__device__ inline void multiply_halves(float (&sums)[4], const uint4& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
  multiply_halves(sums, a.x, a.y, b0);
  multiply_halves(sums, a.z, a.w, b1);
#endif
}

#define KAMERTON_MMA_8X8X16(a_type, first, second, a) \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." a_type  \
      ".s8.s32 {%0, %1}, {%2}, {%3}, "                \
      "{%0, %1};"                                     \
      : "+r"(first), "+r"(second)                     \
      : "r"(a), "r"(b))
#define KAMERTON_MMA_16X8X16(a_type)                               \
  asm("mma.sync.aligned.m16n8k16.row.col.s32." a_type              \
      ".s8.s32 {%0, %1, %2, %3}, {%4, %5}, "                       \
      "{%6}, {%0, %1, %2, %3};"                                    \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) \
      : "r"(upper), "r"(lower), "r"(b))
#define KAMERTON_MMA_16X8X32(a_type)                               \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." a_type              \
      ".s8.s32 {%0, %1, %2, %3}, "                                 \
      "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"              \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

/// sums (16 x 8) += a (16 x 16 bytes, signed or not) * b (16 x 8 signed bytes).
template <bool Signed>
__device__ inline void multiply_bytes(int (&sums)[4], uint32_t upper, uint32_t lower, uint32_t b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Signed) {
    KAMERTON_MMA_16X8X16("s8");
  } else {
    KAMERTON_MMA_16X8X16("u8");
  }
#else
  if constexpr (Signed) {
    KAMERTON_MMA_8X8X16("s8", sums[0], sums[1], upper);
    KAMERTON_MMA_8X8X16("s8", sums[2], sums[3], lower);
  } else {
    KAMERTON_MMA_8X8X16("u8", sums[0], sums[1], upper);
    KAMERTON_MMA_8X8X16("u8", sums[2], sums[3], lower);
  }
#endif
}

/// The same over 32 columns of a.
template <bool Signed>
__device__ inline void multiply_bytes(int (&sums)[4], const uint4& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Signed) {
    KAMERTON_MMA_16X8X32("s8");
  } else {
    KAMERTON_MMA_16X8X32("u8");
  }
#else
  multiply_bytes<Signed>(sums, a.x, a.y, b0);
  multiply_bytes<Signed>(sums, a.z, a.w, b1);
#endif
}

#undef KAMERTON_MMA_8X8X16
#undef KAMERTON_MMA_16X8X16
#undef KAMERTON_MMA_16X8X32

/// sum + the dot product of four bytes of a, signed or not, and four signed bytes of b.
template <bool Signed>
__device__ inline int dot_bytes(uint32_t a, uint32_t b, int sum) {
  if constexpr (Signed) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  } else {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  }
  return sum;
}

}  // namespace kamerton::cuda
