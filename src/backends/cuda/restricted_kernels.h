#pragma once

#include "backends/cuda/runtime.h"

namespace kamerton::cuda {

/// Launches the current device's version of a kernel that keeps to some instructions: see
/// throttling/ptx.h. The first launch has the driver compile it, or fetch it from its own cache.
void launch_restricted(const void* kernel, const InstructionSet& allowed, const LaunchShape& shape,
                       cudaStream_t stream, void* arguments);

}  // namespace kamerton::cuda
