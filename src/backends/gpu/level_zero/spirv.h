#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backends/gpu/launcher.h"

/// Level Zero takes SPIR-V. Macros specialise each program for a format and a shape, so there are
/// too many to ship, and Intel's compiler, which comes with its driver, makes them on first use.
namespace kamerton::gpu::level_zero {

/// The file of the compiler's library. Throws DeviceError, with the remedy, if there is none.
const std::string& compiler_path();

/// Compiles for the GPU with that PCI id, and holds the result to the checks of `spirv-val`, since
/// a driver need not survive a malformed module. Throws DeviceError.
std::vector<std::uint32_t> compile_to_spirv(const Source& source, const Traits& device,
                                            std::uint32_t device_id);

}  // namespace kamerton::gpu::level_zero
