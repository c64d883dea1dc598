#pragma once

#include <optional>
#include <string>

#include "program/program.h"

namespace kamerton::cuda {

/// See Device::why_unsupported.
std::optional<std::string> find_obstacle(const Program& program, const Op& op);

}  // namespace kamerton::cuda
