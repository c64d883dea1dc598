#include "backends/gpu/vulkan/commands.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "backends/gpu/vulkan/recordings.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton::gpu::vulkan {
namespace {

constexpr std::size_t staging_bytes = std::size_t{16} << 20U;

const Allocation& allocation_of(void* memory) {
  return *static_cast<const Allocation*>(memory);
}

Location locate(const Allocation& allocation, std::size_t offset) {
  return {*allocation.block->buffer, allocation.block->serial, allocation.offset + offset};
}

/// Commands gather in a list until they are flushed. The host's bytes pass through a staging
/// buffer, which fills from its start after each `finish`, so that equal steps make equal lists.
class VulkanCommands final : public Commands {
 public:
  VulkanCommands(Connection& connection, Allocator& allocator)
      : connection_(connection),
        staging_(allocator.allocate(staging_bytes, Place::host)),
        recordings_(connection.create<Recordings>(connection)) {}

  ~VulkanCommands() override {
    try {
      connection_.wait_for(last_submission_);
    } catch (const Error& error) {
      log::debug("{}", error.what());
    }
  }

  void set_argument(const Function& function, std::uint32_t index,
                    std::span<const std::byte> bytes) override {
    Call& call = *static_cast<Call*>(function.handle.get());
    std::uint32_t offset = index > 0 ? call.ends.at(index - 1) : 0;
    vk::DeviceAddress address = 0;
    Command& command = call.command;
    if (call.signature.pointers[index]) {
      void* memory = nullptr;
      std::memcpy(static_cast<void*>(&memory), bytes.data(), sizeof(memory));
      // See GIVEN in dialect.glsl.
      address = memory != nullptr ? allocation_of(memory).address() : staging_.address() + 1;
      bytes = std::as_bytes(std::span(&address, 1));
      offset = round_up<std::uint32_t>(offset, sizeof(address));
      std::uint32_t& uses = call.signature.written[index] ? command.writes : command.reads;
      const std::uint32_t bit = 1U << offset / sizeof(address);
      uses = memory != nullptr ? uses | bit : uses & ~bit;
    }
    KAMERTON_ASSERT(offset + bytes.size() <= argument_bytes);
    std::ranges::copy(bytes, &std::as_writable_bytes(std::span(command.arguments))[offset]);
    call.ends.at(index) = static_cast<std::uint32_t>(offset + bytes.size());
    command.used_bytes = std::max(command.used_bytes, call.ends[index]);
  }

  void launch(const Function& function, Grid grid) override {
    const auto& most = connection_.adapter().limits().maxComputeWorkGroupCount;
    if (std::cmp_greater(grid.x, most[0]) || std::cmp_greater(grid.y, most[1]) ||
        std::cmp_greater(grid.z, most[2])) {
      throw DeviceError("Vulkan cannot {} in {} by {} by {} work-groups; lower -ub",
                        function.action, grid.x, grid.y, grid.z);
    }
    Command& command = list_.emplace_back(static_cast<const Call*>(function.handle.get())->command);
    command.grid = grid;
    command.beside = std::exchange(beside_, false);
  }

  void allow_overlap() override { beside_ = true; }

  void write(void* memory, std::size_t offset, std::span<const std::byte> bytes) override {
    stage(bytes.size(), [&](std::size_t done, std::size_t place, std::size_t count) {
      std::memcpy(staging_.block->mapped + place, &bytes[done], count);
      add_copy(staging_, place, allocation_of(memory), offset + done, count);
    });
  }

  void read(void* memory, std::size_t offset, std::span<std::byte> bytes) override {
    stage(bytes.size(), [&](std::size_t done, std::size_t place, std::size_t count) {
      add_copy(allocation_of(memory), offset + done, staging_, place, count);
      deliveries_.push_back({place, bytes.subspan(done, count)});
    });
  }

  void copy(void* memory, std::size_t from, std::size_t to, std::size_t bytes) override {
    add_copy(allocation_of(memory), from, allocation_of(memory), to, bytes);
  }

  void clear(void* memory, std::size_t bytes) override {
    list_.push_back({.arguments = {allocation_of(memory).address()},
                     .writes = 1,
                     .target = locate(allocation_of(memory), 0),
                     .bytes = round_up(bytes, sizeof(std::uint32_t))});
  }

  void flush() override {
    if (!list_.empty()) {
      // Even if this fails, the list must not be sent again: its buffers may be gone by then.
      std::swap(list_, sent_);
      list_.clear();
      last_submission_ = recordings_->submit(sent_);
    }
  }

  void finish() override {
    const std::vector<Delivery> deliveries = std::exchange(deliveries_, {});
    staged_ = 0;
    flush();
    connection_.wait_for(last_submission_);
    for (const auto& [place, target] : deliveries) {
      std::memcpy(target.data(), staging_.block->mapped + place, target.size());
    }
  }

 private:
  struct Delivery {
    std::size_t place;
    std::span<std::byte> target;
  };

  /// Calls `move` for each part of so many bytes, with its place in the staging buffer.
  void stage(std::size_t bytes, const auto& move) {
    for (std::size_t done = 0; done < bytes;) {
      if (staged_ == staging_bytes) {
        finish();
      }
      const std::size_t count = std::min(bytes - done, staging_bytes - staged_);
      move(done, staged_, count);
      staged_ = round_up(staged_ + count, Allocator::alignment);
      done += count;
    }
  }

  /// No two copies have the same place in the staging buffer, so none waits for that.
  void add_copy(const Allocation& source, std::size_t from, const Allocation& target,
                std::size_t to, std::size_t bytes) {
    list_.push_back({.arguments = {source.address(), target.address()},
                     .reads = &source != &staging_ ? 1U : 0U,
                     .writes = &target != &staging_ ? 2U : 0U,
                     .source = locate(source, from),
                     .target = locate(target, to),
                     .bytes = bytes});
  }

  Connection& connection_;
  Allocation staging_;
  std::size_t staged_ = 0;
  std::vector<Delivery> deliveries_;
  std::shared_ptr<Recordings> recordings_;
  bool beside_ = false;
  std::vector<Command> list_;
  std::vector<Command> sent_;
  std::uint64_t last_submission_ = 0;
};

}  // namespace

std::unique_ptr<Commands> create_commands(Connection& connection, Allocator& allocator) {
  return try_to("create a queue",
                [&] { return std::make_unique<VulkanCommands>(connection, allocator); });
}

}  // namespace kamerton::gpu::vulkan
