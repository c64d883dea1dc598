#pragma once

#include "backends/reference/numerics.h"
#include "program/batch.h"

namespace kamerton::reference {

void subsample(const SubsampleOp& op, Rows input, Rows output, int threads);
void relative_attention(const RelativeAttentionOp& op, const Batch& batch, const Operands& rows,
                        int threads);
void glu_conv(const GluConvOp& op, const Batch& batch, Rows input, Rows output);

}  // namespace kamerton::reference
