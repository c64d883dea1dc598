#include "backends/cuda/pinned_region.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "base/arithmetic.h"
#include "base/parallel_for.h"

namespace kamerton::cuda {
namespace {

bool keeps_host_addresses() {
  int device = 0;
  int keeps = 0;
  check(cudaGetDevice(&device), "select a device");
  check(cudaDeviceGetAttribute(&keeps, cudaDevAttrCanUseHostPointerForRegisteredMem, device),
        "describe a device");
  return keeps != 0;
}

}  // namespace

PinnedRegion::PinnedRegion(std::size_t bytes) {
  if (bytes == 0) {
    return;
  }
  if (!keeps_host_addresses()) {
    drivers_own_ = allocate_pinned(bytes);
    return;
  }
  memory_ = cpu::HostBuffer(bytes, "experts");
  constexpr std::size_t share = std::size_t{64} << 20U;
  parallel_for(static_cast<int>(divide_up(bytes, share)),
               static_cast<int>(std::thread::hardware_concurrency()), [&](int index) {
                 const std::size_t first = index * share;
                 std::memset(memory_.data() + first, 0, std::min(share, bytes - first));
               });
  check_pinning(cudaHostRegister(memory_.data(), bytes, cudaHostRegisterDefault), bytes);
  pinned_.reset(memory_.data());
}

}  // namespace kamerton::cuda
