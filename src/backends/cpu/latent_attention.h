#pragma once

#include <memory>

#include "backends/cpu/kv_cache.h"
#include "backends/cpu/operation.h"
#include "backends/cpu/packed_weights.h"
#include "backends/cpu/rotations.h"

namespace kamerton::cpu {

/// `rotations` must serve the op's Rope.
std::unique_ptr<Operation> make_latent_attention(const LatentAttentionOp& op,
                                                 const Settings& settings, PackedWeights& weights,
                                                 KvCache& cache, int layer, Rotations& rotations);

}  // namespace kamerton::cpu
