#pragma once

#include <memory>

#include "backends/backend.h"
#include "backends/opencl/context.h"

namespace kamerton::opencl {

MemoryUse estimate_stage(Context& context, const Program& program, OpRange ops,
                         const StageOptions& options);
std::unique_ptr<Stage> make_stage(Context& context, const Program& program, OpRange ops,
                                  const StageOptions& options);

}  // namespace kamerton::opencl
