#pragma once

#include <optional>

#include "backends/gpu/design.h"

namespace kamerton::gpu {

/// The kernel in GLSL that the settings ask for, if it suits the matrix.
std::optional<Design> design_in_glsl(const Traits& device, const Settings& settings,
                                     const Matrix& matrix, int tile_size);

}  // namespace kamerton::gpu
