#pragma once

#include <string>

#include "engine/placement/fit.h"

namespace kamerton {

/// Says what an overfull fit needs and what is free, and which flags, context or file type would
/// fit instead.
std::string explain_misfit(const Program& program, const Machine& machine,
                           const EngineOptions& options, const Capacity& capacity, const Fit& fit);

}  // namespace kamerton
