#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "backends/cuda/runtime.h"

namespace kamerton::cuda {

/// Copies between the current device and ordinary host memory, on a stream of its own, so that
/// steps go on meanwhile. The bus is several times faster from pinned memory, so the bytes pass
/// through two pinned buffers: the host works on one while the other is on the bus.
class Courier {
 public:
  /// Some of the device's memory, and its place among the host's bytes.
  struct Parcel {
    std::byte* device = nullptr;
    std::size_t host_offset = 0;
    std::size_t bytes = 0;
  };

  explicit Courier(InstructionSet instructions) : stream_(false, instructions) {}

  /// For kernels that must run before or after a copy.
  [[nodiscard]] Stream& stream() { return stream_; }

  /// Both return when all is done.
  void fetch(std::span<const Parcel> parcels, std::span<std::byte> host);
  void send(std::span<const std::byte> host, std::span<const Parcel> parcels);

 private:
  struct Buffer {
    PinnedBuffer memory;  ///< Allocated at its first use.
    Event copied = create_event();
  };

  /// Calls `function(buffer, device, offset in the host's bytes)` for each piece, with the buffers
  /// in turn.
  template <typename Function>
  void for_each_piece(std::span<const Parcel> parcels, const Function& function);

  Stream stream_;
  std::array<Buffer, 2> buffers_;
};

}  // namespace kamerton::cuda
