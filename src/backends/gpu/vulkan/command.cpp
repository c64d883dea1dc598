#include "backends/gpu/vulkan/command.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

namespace kamerton::gpu::vulkan {
namespace {

/// The first waves in which a buffer can be used.
struct Openings {
  std::size_t reading = 0;
  std::size_t writing = 0;
  std::size_t writing_beside = 0;  ///< What `writing` was before the last commands that overlap.
};

}  // namespace

std::vector<Wave> schedule(std::span<const Command> commands) {
  std::unordered_map<std::uint64_t, Openings> buffers;
  std::vector<Wave> waves;
  for (const Command& command : commands) {
    const auto each = [&](std::uint32_t words, const auto& visit) {
      for (; words != 0; words &= words - 1) {
        visit(buffers[command.arguments.at(std::countr_zero(words))]);
      }
    };
    std::size_t wave = 0;
    each(command.reads, [&](const Openings& own) { wave = std::max(wave, own.reading); });
    each(command.writes, [&](Openings& own) {
      own.writing_beside = command.beside ? own.writing_beside : own.writing;
      wave = std::max(wave, own.writing_beside);
    });
    each(command.reads | command.writes,
         [&](Openings& own) { own.writing = std::max(own.writing, wave + 1); });
    each(command.writes, [&](Openings& own) { own.reading = std::max(own.reading, wave + 1); });
    waves.resize(std::max(waves.size(), wave + 1));
    waves[wave].push_back(&command);
  }
  return waves;
}

}  // namespace kamerton::gpu::vulkan
