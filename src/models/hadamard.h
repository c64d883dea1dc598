#pragma once

#include <span>

#include "models/model_reader.h"
#include "program/program.h"

namespace kamerton {

/// Some files, such as Ternary Bonsai 2's, hold matrices whose inputs have been rotated, which
/// spreads outliers before quantisation. If the keys say so, this gives a finished program the ops
/// that rotate its activations to match. `reader` has built it from those `tensors`.
/// Throws UnsupportedError for a rotated tensor that no such op can serve.
void apply_hadamard_keys(const ModelReader& reader, std::span<const Tensor> tensors,
                         Program& program);

}  // namespace kamerton
