#pragma once

#include "backends/cuda/arena.h"

namespace kamerton::cuda {

/// Copies an arena's constants and weights to a device, and returns when they are there. Mapped
/// weights leave resident memory as they go.
void upload(int device, const Arena& arena);

}  // namespace kamerton::cuda
