#pragma once

#include "backends/cuda/kernels/barrier.cuh"

/// Producer and consumer warps, and the warpgroup products that only sm_90a has.
namespace kamerton::cuda {

inline constexpr int warpgroup_size = 4 * warp_size;

/// The barriers of a ring of buffers between some producer warps and some consumer warps.
struct RingBarriers {
  static constexpr int max_stages = 8;

  Barrier filled[max_stages];
  Barrier emptied[max_stages];

  __device__ void initialize(int producer_warps, int consumer_warps) {
    for (int stage = 0; stage < max_stages; ++stage) {
      filled[stage].initialize(producer_warps);
      emptied[stage].initialize(consumer_warps);
    }
  }
};

/// The whole block calls this before it uses the rings.
__device__ inline void initialize_rings(RingBarriers* rings, int count, int consumer_warps,
                                        int producer_warps = 1) {
  if (threadIdx.x < count) {
    rings[threadIdx.x].initialize(producer_warps, consumer_warps);
    publish_shared_writes();
  }
  __syncthreads();
}

/// One thread's place in such a ring.
class RingCursor {
 public:
  __device__ RingCursor(RingBarriers& barriers, std::byte* buffers, int stages, int stage_bytes)
      : barriers_(barriers), buffers_(buffers), stages_(stages), stage_bytes_(stage_bytes) {}

  __device__ std::byte* buffer() const { return buffers_ + stage_ * stage_bytes_; }
  __device__ Barrier& filled() const { return barriers_.filled[stage_]; }
  __device__ Barrier& emptied() const { return barriers_.emptied[stage_]; }

  __device__ void await_filled() const { filled().wait(parity_); }
  __device__ void await_emptied() const { emptied().wait(parity_ ^ 1); }

  __device__ void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  /// Has a producer's share of the buffer copied.
  __device__ void copy(const std::byte* global, int bytes, int offset = 0) {
    filled().arrive_expecting(bytes);
    filled().copy(buffer() + offset, global + offset, bytes, Reuse::likely);
  }

  /// A producer's whole turn, for a buffer that one copy fills.
  __device__ void fill(const std::byte* global, int bytes) {
    await_emptied();
    copy(global, bytes);
    advance();
  }

 private:
  RingBarriers& barriers_;
  std::byte* buffers_;
  int stages_;
  int stage_bytes_;
  int stage_ = 0;
  int parity_ = 0;
};

/// A warp is done with a buffer.
__device__ inline void release(Barrier& barrier) {
  __syncwarp();
  if (lane_index() == 0) {
    barrier.arrive();
  }
}

template <int Registers>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// Describes 128-byte rows in the 128-byte swizzle, in groups of eight that start on 1,024 bytes.
/// Transposed, a row goes on 64 rows later. Adding n to a descriptor moves it on by 16n bytes.
__device__ inline std::uint64_t describe_swizzled(const std::byte* rows) {
  constexpr std::uint64_t layout =
      std::uint64_t{1} << 62 | std::uint64_t{1024 / 16} << 32 | 64 * 128 / 16 << 16;
  return layout | (shared_address(rows) & 0x3FFFF) >> 4;
}

/// How far a descriptor moves for the 16 columns of a step, in slices of 64 rows by 64 columns.
__device__ constexpr int step_offset(int step) {
  return (step / 4 * 64 * 128 + step % 4 * 32) / 16;
}

__device__ inline void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending>
__device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving uses of the sums across the waits above.
template <int Groups>
__device__ inline void pin(float (&sums)[Groups][4]) {
#pragma unroll
  for (int i = 0; i < Groups * 4; ++i) {
    asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
  }
}

// An instruction names each of its sums, so its text is put together from runs.
#define KAMERTON_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define KAMERTON_NAMES_32 KAMERTON_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define KAMERTON_NAMES_64 \
  KAMERTON_NAMES_32       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KAMERTON_NAMES_80 KAMERTON_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define KAMERTON_NAMES_128                                                             \
  KAMERTON_NAMES_64                                                                    \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define KAMERTON_NAMES_192                                                             \
  KAMERTON_NAMES_128                                                                   \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define KAMERTON_NAMES_256                                                                         \
  KAMERTON_NAMES_192                                                                               \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define KAMERTON_GROUP(g) "+f"(sums[g][0]), "+f"(sums[g][1]), "+f"(sums[g][2]), "+f"(sums[g][3])
#define KAMERTON_RUN(g)                                                                   \
  KAMERTON_GROUP(g), KAMERTON_GROUP(g + 1), KAMERTON_GROUP(g + 2), KAMERTON_GROUP(g + 3), \
      KAMERTON_GROUP(g + 4), KAMERTON_GROUP(g + 5), KAMERTON_GROUP(g + 6), KAMERTON_GROUP(g + 7)
#define KAMERTON_WGMMA(columns, inputs, ...)                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns                            \
               "k16.f32.f16.f16 {" KAMERTON_NAMES_##columns "}, " inputs ";"           \
               : __VA_ARGS__                                                           \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int{Accumulate}), \
                 "n"(int{Transposed}))

/// Starts sums (64 x 8 Groups) = a * b, plus the sums if `Accumulate`. Each warp has 16 rows of
/// a (64 x 16 halves) in registers. In shared memory, b has a row for each of its columns, or if
/// `Transposed` for each of its 16 rows.
template <bool Accumulate = true, bool Transposed = false, int Groups>
__device__ inline void start_product(float (&sums)[Groups][4], const uint4& a, std::uint64_t b) {
  if constexpr (Groups == 2) {
    KAMERTON_WGMMA(16, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14", KAMERTON_GROUP(0),
                   KAMERTON_GROUP(1));
  } else if constexpr (Groups == 4) {
    KAMERTON_WGMMA(32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22", KAMERTON_GROUP(0),
                   KAMERTON_GROUP(1), KAMERTON_GROUP(2), KAMERTON_GROUP(3));
  } else if constexpr (Groups == 8) {
    KAMERTON_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", KAMERTON_RUN(0));
  } else if constexpr (Groups == 10) {
    KAMERTON_WGMMA(80, "{%40, %41, %42, %43}, %44, %45, 1, 1, %46", KAMERTON_RUN(0),
                   KAMERTON_GROUP(8), KAMERTON_GROUP(9));
  } else if constexpr (Groups == 16) {
    KAMERTON_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", KAMERTON_RUN(0),
                   KAMERTON_RUN(8));
  } else if constexpr (Groups == 24) {
    KAMERTON_WGMMA(192, "{%96, %97, %98, %99}, %100, %101, 1, 1, %102", KAMERTON_RUN(0),
                   KAMERTON_RUN(8), KAMERTON_RUN(16));
  } else {
    static_assert(Groups == 32);
    KAMERTON_WGMMA(256, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134", KAMERTON_RUN(0),
                   KAMERTON_RUN(8), KAMERTON_RUN(16), KAMERTON_RUN(24));
  }
}

/// The same for 64 columns, with a in shared memory too.
template <bool Accumulate = true>
__device__ inline void start_product(float (&sums)[8][4], std::uint64_t a, std::uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" KAMERTON_NAMES_64
               "}, %32, %33, %34, 1, 1, 0, 0;"
               : KAMERTON_RUN(0)
               : "l"(a), "l"(b), "n"(int{Accumulate}));
}

/// The same for 256 columns, of a transposed b.
__device__ inline void start_transposed_product(float (&sums)[32][4], std::uint64_t a,
                                                std::uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {" KAMERTON_NAMES_256
               "}, %128, %129, 1, 1, 1, 0, 1;"
               : KAMERTON_RUN(0), KAMERTON_RUN(8), KAMERTON_RUN(16), KAMERTON_RUN(24)
               : "l"(a), "l"(b));
}

#undef KAMERTON_NAMES_16
#undef KAMERTON_NAMES_32
#undef KAMERTON_NAMES_64
#undef KAMERTON_NAMES_80
#undef KAMERTON_NAMES_128
#undef KAMERTON_NAMES_192
#undef KAMERTON_NAMES_256
#undef KAMERTON_GROUP
#undef KAMERTON_RUN
#undef KAMERTON_WGMMA

}  // namespace kamerton::cuda
