#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/operation.h"

namespace kamerton::cpu {

std::unique_ptr<Operation> make_keep_outputs(const KeepOutputsOp& op);

/// Each run leaves one prediction for each output in `predictions`.
std::unique_ptr<Operation> make_select(const SelectOp& op, const Settings& settings,
                                       std::vector<Prediction>& predictions);

}  // namespace kamerton::cpu
