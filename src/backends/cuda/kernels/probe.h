#pragma once

#include <cstddef>

#include "backends/cuda/runtime.h"

/// Kernels that show what a device can do.
namespace kamerton::cuda {

/// See Hardware::architecture. Throws DeviceError if the module has no code for the device.
int loaded_architecture();

/// Takes about a millisecond.
Slowdowns probe_instructions();

/// Reads a buffer of whole 16-byte vectors once.
void probe_reading(Stream& stream, const Hardware& hardware, std::byte* buffer, std::size_t bytes);

/// Runs int8 `mma` instructions on registers alone, and returns how many operations they make.
double probe_int8(Stream& stream, const Hardware& hardware, std::byte* sink);

/// The same for `wgmma` on halves.
double probe_wgmma(Stream& stream, const Hardware& hardware, std::byte* sink);

}  // namespace kamerton::cuda
