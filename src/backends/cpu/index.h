#pragma once

#include <memory>

#include "backends/cpu/kv_cache.h"
#include "backends/cpu/operation.h"
#include "backends/cpu/rotations.h"

namespace kamerton::cpu {

/// `rotations` must serve the op's Rope.
std::unique_ptr<Operation> make_index(const IndexOp& op, const Settings& settings, KvCache& cache,
                                      int layer, Rotations& rotations);

}  // namespace kamerton::cpu
