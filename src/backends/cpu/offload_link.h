#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>

#include "backends/offload.h"
#include "base/error.h"

namespace kamerton::cpu {

/// The NPU that a device's stages share, from its first use to its first failure. Any thread may
/// use it.
class OffloadLink {
 public:
  explicit OffloadLink(OffloadOpener open) : open_(std::move(open)) {}

  /// See Offloading::offload.
  MatrixOffload* get();
  [[nodiscard]] bool failed() const { return failed_; }
  /// Leaves all later work to the CPU. Only the first failure is logged.
  void give_up(const Error& error);

 private:
  OffloadOpener open_;
  std::once_flag opened_;
  std::unique_ptr<MatrixOffload> offload_;
  std::atomic<bool> failed_ = false;
};

}  // namespace kamerton::cpu
