#pragma once

#include <memory>

#include "backends/backend.h"
#include "backends/gpu/context.h"

namespace kamerton::gpu {

MemoryUse estimate_stage(Context& context, const Program& program, OpRange ops,
                         const StageOptions& options);
std::unique_ptr<Stage> make_stage(Context& context, const Program& program, OpRange ops,
                                  const StageOptions& options);

}  // namespace kamerton::gpu
