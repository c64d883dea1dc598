#pragma once

#include <memory>

#include "backends/cpu/packed_weights.h"
#include "backends/cpu/step.h"

namespace kamerton::cpu {

std::unique_ptr<Step> make_experts(const ExpertsOp& op, int used, int max_rows,
                                   const Settings& settings, PackedWeights& weights);

}  // namespace kamerton::cpu
