#pragma once

#include "backends/reference/numerics.h"

namespace kamerton::reference {

void norm(const NormOp& op, Rows input, Rows output);
void hadamard(const HadamardOp& op, Rows input, Rows output);
void mix(Rows input, Rows gates, Rows output);
void spread(const SpreadOp& op, const Operands& rows);

}  // namespace kamerton::reference
