#pragma once

#include "models/decoder.h"

/// The blocks that Qwen 4 keeps from Qwen3.5.
namespace kamerton {

bool has_delta_net(const ModelReader& reader, int layer);

/// `op` need only have its options set.
void add_delta_net(Decoder& decoder, int layer, DeltaNetOp op);

/// Beside a shared expert that has a gate of its own.
void add_qwen_experts(Decoder& decoder, int layer);

}  // namespace kamerton
