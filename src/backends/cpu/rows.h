#pragma once

#include <memory>

#include "backends/cpu/operation.h"

/// The ops with no matrix and no state.
namespace kamerton::cpu {

std::unique_ptr<Operation> make_block_conv(const BlockConvOp& op);
std::unique_ptr<Operation> make_unfold(const UnfoldOp& op);
std::unique_ptr<Operation> make_norm(const NormOp& op, const Settings& settings);
std::unique_ptr<Operation> make_hadamard(const HadamardOp& op, const Settings& settings);
std::unique_ptr<Operation> make_mix(const MixOp& op, const Settings& settings);
std::unique_ptr<Operation> make_spread(const SpreadOp& op, const Settings& settings);

}  // namespace kamerton::cpu
