#include "backends/gpu/vulkan/recordings.h"

#include <algorithm>

namespace kamerton::gpu::vulkan {
namespace {

/// A large model's steps of a dozen shapes.
constexpr std::size_t most_kept_commands = 16384;
constexpr std::size_t most_recordings = 256;

using Stage = vk::PipelineStageFlagBits;

vk::AccessFlags accesses_of(vk::PipelineStageFlags stages, bool reads) {
  using enum vk::AccessFlagBits;
  vk::AccessFlags accesses;
  if (stages & Stage::eComputeShader) {
    accesses |= reads ? eShaderWrite | eShaderRead : eShaderWrite;
  }
  if (stages & Stage::eTransfer) {
    accesses |= reads ? eTransferWrite | eTransferRead : eTransferWrite;
  }
  if (stages & Stage::eHost) {
    accesses |= eHostRead;
  }
  return accesses;
}

void add_barrier(const vk::raii::CommandBuffer& buffer, vk::PipelineStageFlags before,
                 vk::PipelineStageFlags after) {
  const vk::MemoryBarrier barrier{.srcAccessMask = accesses_of(before, false),
                                  .dstAccessMask = accesses_of(after, true)};
  buffer.pipelineBarrier(before, after, {}, barrier, {}, {});
}

void add_command(const vk::raii::CommandBuffer& buffer, vk::PipelineLayout layout,
                 const Command& command) {
  const auto& [source, target] = std::tie(command.source, command.target);
  if (command.pipeline) {
    buffer.bindPipeline(vk::PipelineBindPoint::eCompute, command.pipeline);
    buffer.pushConstants<std::byte>(
        layout, vk::ShaderStageFlagBits::eCompute, 0,
        std::as_bytes(std::span(command.arguments)).first(command.used_bytes));
    buffer.dispatch(command.grid.x, command.grid.y, command.grid.z);
  } else if (source.buffer) {
    buffer.copyBuffer(source.buffer, target.buffer,
                      vk::BufferCopy{source.offset, target.offset, command.bytes});
  } else {
    buffer.fillBuffer(target.buffer, target.offset, command.bytes, 0);
  }
}

}  // namespace

Recordings::Recordings(Connection& connection)
    : connection_(connection),
      pool_(connection.device(), {.queueFamilyIndex = connection.adapter().queue_family()}) {}

std::uint64_t Recordings::submit(std::span<const Command> commands) {
  const auto found = std::ranges::find_if(recordings_, [&](const Recording& recording) {
    return std::ranges::equal(recording.commands, commands);
  });
  if (found != recordings_.end()) {
    connection_.wait_for(found->submission);
    recordings_.splice(recordings_.begin(), recordings_, found);
  } else {
    recordings_.push_front({{commands.begin(), commands.end()},
                            try_to("record its work", [&] { return record(commands); })});
    kept_commands_ += commands.size();
  }
  Recording& latest = recordings_.front();
  latest.submission = connection_.submit(*latest.buffer);

  while (recordings_.size() > most_recordings ||
         kept_commands_ > std::max(most_kept_commands, commands.size())) {
    connection_.wait_for(recordings_.back().submission);
    kept_commands_ -= recordings_.back().commands.size();
    recordings_.pop_back();
  }
  return latest.submission;
}

vk::raii::CommandBuffer Recordings::record(std::span<const Command> commands) const {
  vk::raii::CommandBuffer buffer = std::move(connection_.device().allocateCommandBuffers(
      {.commandPool = *pool_, .commandBufferCount = 1})[0]);
  buffer.begin({});
  // A barrier costs less if it names only launches, as it can with no copy on either side.
  const vk::PipelineStageFlags both = Stage::eComputeShader | Stage::eTransfer;
  bool copied = true;
  for (const Wave& wave : schedule(commands)) {
    const bool copies =
        std::ranges::any_of(wave, [](const Command* own) { return !own->pipeline; });
    const vk::PipelineStageFlags stages = copied || copies ? both : Stage::eComputeShader;
    add_barrier(buffer, stages, stages);
    for (const Command* command : wave) {
      add_command(buffer, connection_.layout(), *command);
    }
    copied = copies;
  }
  add_barrier(buffer, both, Stage::eHost);
  buffer.end();
  return buffer;
}

}  // namespace kamerton::gpu::vulkan
