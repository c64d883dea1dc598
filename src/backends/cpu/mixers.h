#pragma once

#include <memory>

#include "backends/cpu/state_slots.h"
#include "backends/cpu/step.h"

namespace kamerton::cpu {

/// Each adds its op's state to `states`.
std::unique_ptr<Step> make_short_conv(const ShortConvOp& op, const Settings& settings,
                                      StateSlots& states);
std::unique_ptr<Step> make_delta_net(const DeltaNetOp& op, const Settings& settings,
                                     StateSlots& states);

std::unique_ptr<Step> make_unfold(const UnfoldOp& op);
std::unique_ptr<Step> make_norm(const NormOp& op, const Settings& settings);

}  // namespace kamerton::cpu
