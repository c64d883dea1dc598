#include "backends/gpu/vulkan/memory.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/units.h"

namespace kamerton::gpu::vulkan {
namespace {

constexpr std::size_t shared_block_bytes = std::size_t{16} << 20U;
constexpr std::size_t most_shared_bytes = shared_block_bytes / 16;

/// The types of memory to try, best first. Only an integrated GPU may go on to another heap: on a
/// card, that would silently put weights behind the bus, or pinned ones in memory that is spoken
/// for.
std::vector<std::uint32_t> types_for(const Adapter& adapter, Place place, std::uint32_t allowed) {
  using enum vk::MemoryPropertyFlagBits;
  const auto flags_of = [&](std::uint32_t type) {
    return adapter.memory().memoryTypes[type].propertyFlags;
  };
  const vk::MemoryPropertyFlags known = eDeviceLocal | eHostVisible | eHostCoherent | eHostCached;
  const vk::MemoryPropertyFlags needed = place == Place::host ? eHostVisible | eHostCoherent
                                         : adapter.traits().integrated ? vk::MemoryPropertyFlags()
                                                                       : eDeviceLocal;
  std::vector<std::uint32_t> types;
  for (std::uint32_t type = 0; type < adapter.memory().memoryTypeCount; ++type) {
    if ((allowed >> type & 1U) != 0 && (flags_of(type) & needed) == needed &&
        !(flags_of(type) & ~known)) {
      types.push_back(type);
    }
  }
  const auto is_local = [&](std::uint32_t type) {
    return static_cast<bool>(flags_of(type) & eDeviceLocal);
  };
  if (place == Place::host && !adapter.traits().integrated &&
      !std::ranges::all_of(types, is_local)) {
    std::erase_if(types, is_local);
  }
  std::ranges::stable_sort(types, {}, [&](std::uint32_t type) {
    const auto has = [&](vk::MemoryPropertyFlagBits flag) {
      return static_cast<bool>(flags_of(type) & flag);
    };
    return place == Place::host ? std::tuple(!has(eHostCached), has(eDeviceLocal))
                                : std::tuple(!has(eDeviceLocal), has(eHostVisible));
  });
  return types;
}

}  // namespace

Allocation Allocator::allocate(std::size_t bytes, Place place) {
  bytes = round_up(bytes, alignment);
  const std::scoped_lock lock(mutex_);
  if (place == Place::host || bytes > most_shared_bytes) {
    return {create_block(bytes, place)};
  }
  std::shared_ptr<Block> block = open_.lock();
  if (!block || used_ + bytes > shared_block_bytes) {
    open_ = block = create_block(shared_block_bytes, place);
    used_ = 0;
  }
  return {std::move(block), std::exchange(used_, used_ + bytes)};
}

std::shared_ptr<Block> Allocator::create_block(std::size_t bytes, Place place) {
  return try_to(fmt::format("allocate {}", format_bytes(bytes)), [&] {
    using enum vk::BufferUsageFlagBits;
    const vk::raii::Device& device = connection_.device();
    auto block = connection_.create<Block>();
    block->serial = ++blocks_;
    block->buffer = device.createBuffer(
        {.size = bytes,
         .usage = eStorageBuffer | eShaderDeviceAddress | eTransferSrc | eTransferDst});
    const vk::MemoryRequirements needs = block->buffer.getMemoryRequirements();
    const vk::MemoryAllocateFlagsInfo flags{.flags = vk::MemoryAllocateFlagBits::eDeviceAddress};
    const std::vector types = types_for(connection_.adapter(), place, needs.memoryTypeBits);
    for (std::size_t index = 0; !*block->memory; ++index) {
      try {
        block->memory = device.allocateMemory(
            {.pNext = &flags, .allocationSize = needs.size, .memoryTypeIndex = types.at(index)});
      } catch (const vk::OutOfDeviceMemoryError&) {
        if (index + 1 == types.size()) {
          throw;
        }
      }
    }
    block->buffer.bindMemory(*block->memory, 0);
    block->address = device.getBufferAddress({.buffer = *block->buffer});
    if (place == Place::host) {
      block->mapped = static_cast<std::byte*>(block->memory.mapMemory(0, VK_WHOLE_SIZE));
    }
    return block;
  });
}

}  // namespace kamerton::gpu::vulkan
