#pragma once

#include <memory>
#include <vector>

#include "backends/backend.h"
#include "backends/cpu/instruction_sets.h"
#include "backends/offload.h"

/// The CPU back end: one set of kernels, compiled for several instruction sets and chosen at run
/// time, over repacked weights and a pool of threads.
namespace kamerton::cpu {

/// `sets` become the candidates of "cpu.isa". `open_npu` is called when a stage first has an
/// OffloadRequest.
std::unique_ptr<Device> make_device(std::vector<InstructionSet> sets = usable_instruction_sets(),
                                    OffloadOpener open_npu = {});

}  // namespace kamerton::cpu
