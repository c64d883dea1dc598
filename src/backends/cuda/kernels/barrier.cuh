#pragma once

#include "backends/cuda/kernels/primitives.cuh"

/// Transaction barriers and bulk copies, which need sm_90. A kernel that uses them compiles for
/// older cards too, but the host must not launch it there.
namespace kamerton::cuda {

#if __CUDA_ARCH__ >= 900
#define KAMERTON_SM90(...) asm volatile(__VA_ARGS__)
#else
#define KAMERTON_SM90(...) __trap()
#endif

// Before CUDA 12.8 a copy could name only its cluster's shared memory. That is one instruction on
// Hopper, but a call into the driver on sm_120, which is reported to take 3.5 GB.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define KAMERTON_OWN_SHARED "shared::cta"
#else
#define KAMERTON_OWN_SHARED "shared::cluster"
#endif

/// True in one lane of a whole warp. Unlike a test of the lane's index, it lets the compiler keep a
/// copy's operands in uniform registers.
__device__ inline bool elect_lane() {
  uint32_t elected = 0;
  KAMERTON_SM90("{ .reg .pred own; elect.sync _|own, 0xFFFFFFFF; selp.u32 %0, 1, 0, own; }"
                : "=r"(elected));
  return elected != 0;
}

/// A barrier in shared memory that counts both arrivals and copied bytes.
class Barrier {
 public:
  __device__ void initialize(int arrivals) {
    KAMERTON_SM90("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  __device__ void arrive() {
    KAMERTON_SM90("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    KAMERTON_SM90("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                  "r"(bytes)
                  : "memory");
  }

  /// Waits for the end of the phase with this parity.
  __device__ void wait(int parity) {
    KAMERTON_SM90(
        "{\n"
        ".reg .pred done;\n"
        "retry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  /// Starts a copy whose bytes this barrier counts.
  __device__ void copy(std::byte* shared, const std::byte* global, int bytes, Reuse reuse) {
    KAMERTON_SM90("cp.async.bulk." KAMERTON_OWN_SHARED
                  ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
                  "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
                  "l"(global), "r"(bytes), "r"(address()), "l"(cache_policy(reuse))
                  : "memory");
  }

 private:
  __device__ uint32_t address() const { return shared_address(&state_); }

  std::uint64_t state_;
};

/// Makes this thread's writes to shared memory visible to bulk copies and warpgroup products.
__device__ inline void publish_shared_writes() {
  KAMERTON_SM90("fence.proxy.async.shared::cta;" ::: "memory");
}

#undef KAMERTON_OWN_SHARED
#undef KAMERTON_SM90

}  // namespace kamerton::cuda
