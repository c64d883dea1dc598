#pragma once

#include "backends/reference/numerics.h"
#include "program/batch.h"

namespace kamerton::reference {

void splice(const SpliceOp& op, const Batch& batch, Rows source, Rows output);
void gather(const GatherOp& op, Rows taps, Rows output);
void fold(const FoldOp& op, Rows input, Rows output);
void pointwise(const PointwiseOp& op, Rows input, Rows output);

}  // namespace kamerton::reference
