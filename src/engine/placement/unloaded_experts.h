#pragma once

#include <optional>

#include "engine/placement/fit.h"

namespace kamerton {

/// For a fit that the host has no room for: the same, with the host keeping only the experts that
/// were used last, and reading the others from the file. Empty if that does not fit either.
std::optional<Fit> leave_experts_in_file(const Program& program, const Machine& machine,
                                         const EngineOptions& options, const Capacity& capacity,
                                         const Fit& overfull);

}  // namespace kamerton
