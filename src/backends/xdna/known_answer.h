#pragma once

#include "backends/xdna/kernel.h"

namespace kamerton::xdna {

/// Runs the design on whole numbers, whose sums are exact in either type. Throws DeviceError
/// unless every sum is right.
void check_known_answer(const Design& design, Kernel& kernel);

}  // namespace kamerton::xdna
