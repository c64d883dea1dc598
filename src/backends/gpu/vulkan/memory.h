#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

#include "backends/gpu/vulkan/connection.h"

namespace kamerton::gpu::vulkan {

enum class Place { device, host };

/// One of the driver's allocations, as one buffer.
struct Block {
  vk::raii::DeviceMemory memory = nullptr;
  vk::raii::Buffer buffer = nullptr;
  vk::DeviceAddress address = 0;
  std::byte* mapped = nullptr;  ///< Only in Place::host.
  std::uint64_t serial = 0;     ///< Unlike the driver's handles, it is never used again.
};

/// What a Handle to memory points at.
struct Allocation {
  std::shared_ptr<Block> block;
  std::size_t offset = 0;

  [[nodiscard]] vk::DeviceAddress address() const { return block->address + offset; }
};

/// Drivers allow as few as 4,096 allocations, so small buffers share a block, which is freed with
/// the last of them. Any thread may use it.
class Allocator {
 public:
  /// Every allocation starts at a multiple of this, and owns the bytes up to the next.
  static constexpr std::size_t alignment = 256;

  explicit Allocator(const Connection& connection) : connection_(connection) {}

  /// Throws ResourceError.
  [[nodiscard]] Allocation allocate(std::size_t bytes, Place place);

 private:
  [[nodiscard]] std::shared_ptr<Block> create_block(std::size_t bytes, Place place);

  const Connection& connection_;
  std::mutex mutex_;
  std::uint64_t blocks_ = 0;
  std::weak_ptr<Block> open_;
  std::size_t used_ = 0;  ///< Of the open block.
};

}  // namespace kamerton::gpu::vulkan
