#pragma once

#include <cstdint>

#include "engine/placement.h"

namespace kamerton {

/// Gives a recurrent model further state slots, in which the prompt cache keeps snapshots on the
/// devices. They come out of what the placement leaves free beyond `margin`, so they never displace
/// weights or context.
void add_snapshot_slots(const Program& program, std::uint64_t margin, Placement& placement);

}  // namespace kamerton
