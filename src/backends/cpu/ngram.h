#pragma once

#include <memory>

#include "backends/cpu/operation.h"
#include "backends/cpu/state_slots.h"

namespace kamerton::cpu {

/// The table stays in its file, and takes no memory of the stage's.
std::unique_ptr<Operation> make_ngram(const NgramOp& op, const Settings& settings, OpStates states);

}  // namespace kamerton::cpu
