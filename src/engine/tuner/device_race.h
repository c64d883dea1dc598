#pragma once

#include <span>
#include <vector>

#include "engine/placement.h"
#include "tuning/race.h"

/// A GPU that CUDA does not reach may be slower than the CPU, and may be listed several times, by
/// Vulkan, OpenCL's platforms and Level Zero. So all race, and only one driver's cards are used.
namespace kamerton::tuner {

struct DeviceRace {
  /// The fastest, and the cards like it that its driver lists. Empty if none could run.
  std::vector<const Device*> winners;
  std::vector<Heat> heats;  ///< Each speed is against the winner's.
  bool conclusive = true;   ///< None lacked memory, which may be free next time.
};

/// Times a prompt and a reply on a few of the program's layers, of which it must have some. A
/// device that cannot run the program, or answers wrongly, is dropped with a warning.
DeviceRace race_devices(const Program& program, std::span<const Device* const> devices,
                        const StageOptions& options);

enum class Racing { never, unless_stored, always };

/// `find_targets`, or else the GPUs that win the race. The CPU is in it unless `options` ask for
/// layers on a GPU. With no race and no stored result, the likeliest GPU is taken. A card that
/// the process has used, by name or not, enters only in that way, so that its memory has one name.
std::vector<const Device*> choose_targets(const Program& program, DeviceRegistry& registry,
                                          const EngineOptions& options, Racing racing);

}  // namespace kamerton::tuner
