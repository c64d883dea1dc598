#include "backends/cuda/host/tile_kernels.h"

namespace kamerton::cpu::avx2_tiles {
const cuda::TileKernels& kernels();
}  // namespace kamerton::cpu::avx2_tiles

namespace kamerton::cuda {

const TileKernels* find_tile_kernels() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return &cpu::avx2_tiles::kernels();
  }
#endif
  return nullptr;
}

}  // namespace kamerton::cuda
