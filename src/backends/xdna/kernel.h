#pragma once

#include <xrt/xrt_bo.h>
#include <xrt/xrt_device.h>
#include <xrt/xrt_hw_context.h>
#include <xrt/xrt_kernel.h>

#include <array>
#include <cstddef>
#include <span>
#include <string>

#include "backends/xdna/design.h"

/// Every call into XRT. Failures become DeviceError, unless a function says otherwise.
namespace kamerton::xdna {

std::string xrt_version();

/// The values are the kernel's argument numbers.
enum class Operand { instructions = 1, inputs = 3, weights = 4, sums = 5 };

/// Host memory that the NPU reaches without passing through the CPU's caches.
class Buffer {
 public:
  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  /// Lets the NPU see what was written to the first `count` bytes.
  void send(std::size_t count);
  void send() { send(bytes_.size()); }
  /// Lets the CPU see what the NPU wrote there.
  void fetch(std::size_t count);

 private:
  friend class Kernel;

  xrt::bo object_;
  std::span<std::byte> bytes_;
};

/// A design, loaded into the NPU, which works through a queue of runs in order.
class Kernel {
 public:
  /// The driver takes no more for one context.
  static constexpr int queue_depth = 4;

  /// `design` must outlive it.
  explicit Kernel(const Design& design);
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  ~Kernel() = default;

  /// One tile of zeros, already sent. Throws ResourceError if the system refuses it.
  [[nodiscard]] Buffer allocate(Operand operand) const;

  /// Queues a run. The CPU must not change its buffers, or read the sums, before its `wait`.
  void start(const Buffer& inputs, const Buffer& weights, const Buffer& sums);
  /// Waits for the oldest run in the queue.
  void wait();

 private:
  [[nodiscard]] std::size_t size_of(Operand operand) const;

  const Design& design_;
  xrt::device device_;
  /// Of the last runs. After a failure, the NPU may use them for as long as the context lasts.
  std::array<std::array<xrt::bo, 3>, queue_depth> operands_;
  xrt::hw_context context_;
  xrt::kernel kernel_;
  Buffer instructions_;
  std::array<xrt::run, queue_depth> runs_;
  std::size_t started_ = 0;
  std::size_t finished_ = 0;
};

}  // namespace kamerton::xdna
