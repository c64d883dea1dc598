#pragma once

#include <optional>
#include <string>

#include "program/ops.h"

namespace kamerton::gpu {

/// See Device::why_unsupported.
std::optional<std::string> find_obstacle(const Op& op);

}  // namespace kamerton::gpu
