#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/cpu/system/thread_plan.h"

/// The ways to run one phase that are worth racing. "auto" is the usual way, "4" is that many
/// threads, and "@0-3+6" is a thread pinned to each of those CPUs.
namespace kamerton::cpu {

/// "auto" comes first.
std::vector<std::string> list_core_sets(const Topology& topology);

/// The plan for one of those. `threads` is how many "auto" means.
ThreadPlan plan_core_set(std::string_view name, int threads, const ThreadOptions& options,
                         const Topology& topology);

}  // namespace kamerton::cpu
