#pragma once

#include <memory>

#include "backends/cpu/operation.h"
#include "backends/cpu/packed_weights.h"

namespace kamerton::cpu {

std::unique_ptr<Operation> make_route(const RouteOp& op, int max_rows, const Settings& settings,
                                      PackedWeights& weights);

}  // namespace kamerton::cpu
