#pragma once

#include <memory>

#include "backends/cpu/operation.h"
#include "backends/cpu/state_slots.h"

namespace kamerton::cpu {

std::unique_ptr<Operation> make_short_conv(const ShortConvOp& op, const Settings& settings,
                                           OpStates states);
std::unique_ptr<Operation> make_silu_conv(const SiluConvOp& op, const Settings& settings,
                                          OpStates states);
std::unique_ptr<Operation> make_scan(const ScanOp& op, const Settings& settings, OpStates states);
std::unique_ptr<Operation> make_delta_net(const DeltaNetOp& op, const Settings& settings,
                                          OpStates states);
std::unique_ptr<Operation> make_carry(const CarryOp& op, OpStates states);

}  // namespace kamerton::cpu
