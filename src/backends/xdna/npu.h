#pragma once

#include <memory>

#include "backends/offload.h"
#include "backends/xdna/design.h"

namespace kamerton::xdna {

/// Loads a design and checks its answer. Throws DeviceError or ResourceError.
std::unique_ptr<MatrixOffload> open_npu(const Design& design);

}  // namespace kamerton::xdna
