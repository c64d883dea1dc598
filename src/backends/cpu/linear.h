#pragma once

#include <memory>

#include "backends/cpu/operation.h"
#include "backends/cpu/packed_weights.h"

namespace kamerton::cpu {

std::unique_ptr<Operation> make_embed(const EmbedOp& op, const Settings& settings,
                                      PackedWeights& weights);

/// `pooled` says that the program turns tokens into embeddings.
std::unique_ptr<Operation> make_linear(const LinearOp& op, int max_rows, const Settings& settings,
                                       PackedWeights& weights, bool pooled);

}  // namespace kamerton::cpu
