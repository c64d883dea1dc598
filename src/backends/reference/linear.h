#pragma once

#include "backends/reference/numerics.h"
#include "program/batch.h"

namespace kamerton::reference {

/// weights * input + bias, for each input. It leaves out the terms.
Matrix project(const Projection& projection, const Matrix& inputs, int threads);

void embed(const EmbedOp& op, const Batch& batch, Rows output);
void unfold(const UnfoldOp& op, const Batch& batch, Rows input, Rows output);
/// `on_outputs` says that the rows are the batch's outputs.
void linear(const LinearOp& op, const Batch& batch, bool on_outputs, Rows input, Rows factors,
            Rows output, int threads);

}  // namespace kamerton::reference
