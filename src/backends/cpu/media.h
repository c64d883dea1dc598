#pragma once

#include <memory>

#include "backends/cpu/operation.h"
#include "backends/cpu/packed_weights.h"

/// The ops that turn an image or a recording into rows, and put those among a text's.
namespace kamerton::cpu {

std::unique_ptr<Operation> make_splice(const SpliceOp& op, const Settings& settings);
std::unique_ptr<Operation> make_gather(const GatherOp& op, const Settings& settings,
                                       PackedWeights& weights);
std::unique_ptr<Operation> make_fold(const FoldOp& op, const Settings& settings);
std::unique_ptr<Operation> make_pointwise(const PointwiseOp& op, const Settings& settings);

}  // namespace kamerton::cpu
