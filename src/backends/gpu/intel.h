#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>

#include "backends/gpu/launcher.h"

/// What OpenCL and Level Zero both know of Intel's GPUs.
namespace kamerton::gpu::intel {

inline constexpr std::uint32_t vendor_id = 0x8086;
inline constexpr const char* xmx = "cl_intel_subgroup_matrix_multiply_accumulate";

/// For the compiler of machine code. A GPU with a matrix engine can give a thread twice the
/// registers, and run half as many. This allows that for the kernels that would otherwise spill.
inline const char* register_option(const Traits& device) {
  return device.has(xmx) ? "-cl-intel-enable-auto-large-GRF-mode" : "";
}

/// For the compiler of OpenCL C, whose release 22 declares the matrix engine's functions, and block
/// reads of local memory, only when it is asked.
inline std::string declaring_options(const Traits& device) {
  return device.has(xmx) ? fmt::format("-D{} -Dcl_intel_subgroup_local_block_io", xmx) : "";
}

}  // namespace kamerton::gpu::intel
