#pragma once

#include <memory>

#include "backends/cpu/packed_weights.h"
#include "backends/cpu/step.h"

namespace kamerton::cpu {

std::unique_ptr<Step> make_embed(const EmbedOp& op, const Settings& settings,
                                 PackedWeights& weights);

std::unique_ptr<Step> make_linear(const LinearOp& op, int max_rows, const Settings& settings,
                                  PackedWeights& weights);

}  // namespace kamerton::cpu
