#pragma once

#include <cstddef>

#include "backends/cpu/system/host_buffer.h"
#include "backends/cuda/runtime.h"

namespace kamerton::cuda {

/// Gigabytes of pinned memory. The driver would clear them on one thread and in small pages, so
/// they are made here, in huge ones, and only then handed to it.
class PinnedRegion {
 public:
  /// Throws ResourceError.
  explicit PinnedRegion(std::size_t bytes);

  /// Null for no bytes. Kernels address it through the same pointer.
  [[nodiscard]] std::byte* data() const { return pinned_ ? pinned_.get() : drivers_own_.get(); }

 private:
  cpu::HostBuffer memory_;
  Owned<std::byte*, cudaHostUnregister> pinned_;
  PinnedBuffer drivers_own_;  ///< Where kernels would need other addresses for ours, as under WSL.
};

}  // namespace kamerton::cuda
