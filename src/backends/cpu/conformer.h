#pragma once

#include <memory>

#include "backends/cpu/operation.h"

namespace kamerton::cpu {

std::unique_ptr<Operation> make_subsample(const SubsampleOp& op, const Settings& settings);
std::unique_ptr<Operation> make_relative_attention(const RelativeAttentionOp& op,
                                                   const Settings& settings);
std::unique_ptr<Operation> make_glu_conv(const GluConvOp& op, const Settings& settings);

}  // namespace kamerton::cpu
