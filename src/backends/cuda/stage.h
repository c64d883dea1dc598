#pragma once

#include <memory>

#include "backends/backend.h"
#include "backends/cuda/settings.h"

namespace kamerton::cuda {

MemoryUse estimate_stage(const Program& program, OpRange ops, const StageOptions& options,
                         const Settings& settings);

/// `device` must be the current one.
std::unique_ptr<Stage> make_stage(int device, const Program& program, OpRange ops,
                                  const StageOptions& options, const Settings& settings);

}  // namespace kamerton::cuda
