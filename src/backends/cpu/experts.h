#pragma once

#include <memory>

#include "backends/cpu/expert_slots.h"
#include "backends/cpu/operation.h"
#include "backends/cpu/packed_weights.h"

namespace kamerton::cpu {

/// The matrices go among `weights`, unless there is a `cache`.
std::unique_ptr<Operation> make_experts(const ExpertsOp& op, int used, int max_rows,
                                        const Settings& settings, PackedWeights& weights,
                                        ExpertSlots* cache);

}  // namespace kamerton::cpu
