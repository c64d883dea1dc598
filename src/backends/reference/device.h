#pragma once

#include <memory>

#include "backends/backend.h"

/// The definition of every op: plain code that decodes weights exactly, computes in double, and
/// rounds only where it stores an activation or a cache entry. Its results do not depend on the
/// thread count or on how rows are batched.
namespace kamerton::reference {

std::unique_ptr<Device> make_device();

}  // namespace kamerton::reference
