#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "engine/placement.h"
#include "engine/work.h"

/// What a placement means to its user.
namespace kamerton {

/// See Placement::describe.
std::string summarize_plan(const Program& program, const Placement& placement);

/// The size of the tensors that stay in the file, wherever the rest goes.
std::uint64_t unloaded_bytes(const Program& program);

/// A line for each setting that changes nothing for this program.
std::vector<std::string> list_idle_settings(const Program& program, const StageOptions& options);

/// Lines that say what each device holds, in how much memory, and what is streamed to it.
std::vector<std::string> format_plan(const Program& program, const Placement& placement);

/// The rates of each stage's device.
std::vector<DeviceRates> measure_rates(const Placement& placement);

/// The time that the tally's work would take if each stage ran at its `rates`, and nothing had to
/// pass between them.
double limit_seconds(const Program& program, const Placement& placement,
                     std::span<const DeviceRates> rates, const Tally& tally);

/// The most tokens a second that one sequence could generate with `depth` tokens cached.
double decode_limit(const Program& program, const Placement& placement,
                    std::span<const DeviceRates> rates, int depth);

}  // namespace kamerton
