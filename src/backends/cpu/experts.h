#pragma once

#include <memory>

#include "backends/cpu/operation.h"
#include "backends/cpu/packed_weights.h"

namespace kamerton::cpu {

std::unique_ptr<Operation> make_experts(const ExpertsOp& op, int used, int max_rows,
                                        const Settings& settings, PackedWeights& weights);

}  // namespace kamerton::cpu
