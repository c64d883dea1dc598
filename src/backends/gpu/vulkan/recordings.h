#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include "backends/gpu/vulkan/connection.h"

namespace kamerton::gpu::vulkan {

/// A place in a Block.
struct Location {
  vk::Buffer buffer;
  std::uint64_t serial = 0;
  std::size_t offset = 0;

  bool operator==(const Location&) const = default;
};

/// A launch if it has a pipeline, or else a copy if it has a source, or else a fill with zeros.
struct Command {
  bool waits = false;  ///< For all the commands before it.
  vk::Pipeline pipeline;
  Grid grid;
  std::uint32_t used_bytes = 0;
  std::array<std::byte, argument_bytes> arguments{};
  Location source;
  Location target;
  std::size_t bytes = 0;

  bool operator==(const Command&) const = default;
};

/// Submits lists of commands, and keeps the command buffers of the latest. Whatever changes between
/// two steps of one shape is in the packed batch, so a step is recorded once and then replayed.
class Recordings {
 public:
  explicit Recordings(Connection& connection);

  /// They follow all that was submitted before. Returns the submission's number.
  std::uint64_t submit(std::span<const Command> commands);

 private:
  struct Recording {
    std::vector<Command> commands;
    vk::raii::CommandBuffer buffer;
    std::uint64_t submission = 0;  ///< Its last.
  };

  [[nodiscard]] vk::raii::CommandBuffer record(std::span<const Command> commands) const;

  Connection& connection_;
  vk::raii::CommandPool pool_;
  std::list<Recording> recordings_;  ///< The latest first.
  std::size_t kept_commands_ = 0;
};

}  // namespace kamerton::gpu::vulkan
