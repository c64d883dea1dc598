#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include "backends/gpu/vulkan/command.h"
#include "backends/gpu/vulkan/connection.h"

namespace kamerton::gpu::vulkan {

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
