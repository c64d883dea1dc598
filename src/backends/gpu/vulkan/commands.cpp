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

const Allocation* allocation_of(void* memory) {
  return static_cast<const Allocation*>(memory);
}

Location locate(const Allocation& allocation, std::size_t offset) {
  return {*allocation.block->buffer, allocation.block->serial, allocation.offset + offset};
}

/// The buffers that commands have used since the last barrier. Commands that need none overlap.
class Hazards {
 public:
  void note(const Allocation* memory, bool writes) {
    if (memory != nullptr) {
      next_.push_back({memory, writes});
    }
  }

  /// Ends a command, and tells whether it must wait. If it is `beside` the last one, those two may
  /// write the same buffers.
  bool settle(bool beside = false) {
    const bool waits = std::ranges::any_of(next_, [&](const Use& own) {
      return std::ranges::any_of(used_, [&](const Use& other) {
        return own.memory == other.memory &&
               (own.writes != other.writes || (own.writes && !beside));
      });
    });
    // The search must stay short where nothing ever waits, as among a cache's copies.
    constexpr std::size_t most_uses = 256;
    const bool restarts = waits || used_.size() > most_uses;
    used_.resize(restarts ? 0 : used_.size());
    used_.insert(used_.end(), next_.begin(), next_.end());
    next_.clear();
    return restarts;
  }

  void clear() { used_.clear(); }

 private:
  struct Use {
    const Allocation* memory;
    bool writes;
  };

  std::vector<Use> used_;
  std::vector<Use> next_;
};

/// Commands gather in a list until they are flushed. The host's bytes pass through a staging
/// buffer, which fills from its start after each `finish`, so that equal steps make equal lists.
class VulkanCommands final : public Commands {
 public:
  VulkanCommands(Connection& connection, Allocator& allocator)
      : connection_(connection),
        staging_(allocator.allocate(staging_bytes, Place::host)),
        recordings_(connection) {}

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
    if (call.pipeline->signature().pointers[index]) {
      void* memory = nullptr;
      std::memcpy(static_cast<void*>(&memory), bytes.data(), sizeof(memory));
      call.memories.at(index) = allocation_of(memory);
      // See GIVEN in dialect.glsl.
      address = memory != nullptr ? allocation_of(memory)->address() : staging_.address() + 1;
      bytes = std::as_bytes(std::span(&address, 1));
      offset = round_up<std::uint32_t>(offset, sizeof(address));
    }
    KAMERTON_ASSERT(offset + bytes.size() <= argument_bytes);
    std::ranges::copy(bytes, &call.arguments.at(offset));
    call.ends.at(index) = static_cast<std::uint32_t>(offset + bytes.size());
    call.count = std::max(call.count, index + 1);
  }

  void launch(const Function& function, Grid grid) override {
    const auto& most = connection_.adapter().limits().maxComputeWorkGroupCount;
    if (std::cmp_greater(grid.x, most[0]) || std::cmp_greater(grid.y, most[1]) ||
        std::cmp_greater(grid.z, most[2])) {
      throw DeviceError("Vulkan cannot {} in {} by {} by {} work-groups; lower -ub",
                        function.action, grid.x, grid.y, grid.z);
    }
    const Call& call = *static_cast<const Call*>(function.handle.get());
    for (std::uint32_t index = 0; index < call.count; ++index) {
      hazards_.note(call.memories[index], call.pipeline->signature().written[index]);
    }
    list_.push_back({.waits = hazards_.settle(std::exchange(beside_, false)),
                     .pipeline = call.pipeline->get(),
                     .grid = grid,
                     .used_bytes = call.ends[call.count - 1],
                     .arguments = call.arguments});
  }

  void allow_overlap() override { beside_ = true; }

  void write(void* memory, std::size_t offset, std::span<const std::byte> bytes) override {
    stage(bytes.size(), [&](std::size_t done, std::size_t place, std::size_t count) {
      std::memcpy(staging_.block->mapped + place, &bytes[done], count);
      hazards_.note(allocation_of(memory), true);
      add_copy(locate(staging_, place), locate(*allocation_of(memory), offset + done), count);
    });
  }

  void read(void* memory, std::size_t offset, std::span<std::byte> bytes) override {
    stage(bytes.size(), [&](std::size_t done, std::size_t place, std::size_t count) {
      hazards_.note(allocation_of(memory), false);
      add_copy(locate(*allocation_of(memory), offset + done), locate(staging_, place), count);
      deliveries_.push_back({place, bytes.subspan(done, count)});
    });
  }

  void copy(void* memory, std::size_t from, std::size_t to, std::size_t bytes) override {
    hazards_.note(allocation_of(memory), true);
    add_copy(locate(*allocation_of(memory), from), locate(*allocation_of(memory), to), bytes);
  }

  void clear(void* memory, std::size_t bytes) override {
    hazards_.note(allocation_of(memory), true);
    add_copy({}, locate(*allocation_of(memory), 0), round_up(bytes, sizeof(std::uint32_t)));
  }

  void flush() override {
    if (!list_.empty()) {
      // Even if this fails, the list must not be sent again: its buffers may be gone by then.
      const std::vector<Command> list = std::exchange(list_, {});
      list_.reserve(list.size());
      hazards_.clear();
      last_submission_ = recordings_.submit(list);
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

  void add_copy(const Location& source, const Location& target, std::size_t bytes) {
    list_.push_back(
        {.waits = hazards_.settle(), .source = source, .target = target, .bytes = bytes});
  }

  Connection& connection_;
  Allocation staging_;
  std::size_t staged_ = 0;
  std::vector<Delivery> deliveries_;
  Recordings recordings_;
  Hazards hazards_;
  bool beside_ = false;
  std::vector<Command> list_;
  std::uint64_t last_submission_ = 0;
};

}  // namespace

std::unique_ptr<Commands> create_commands(Connection& connection, Allocator& allocator) {
  return try_to("create a queue",
                [&] { return std::make_unique<VulkanCommands>(connection, allocator); });
}

}  // namespace kamerton::gpu::vulkan
