#pragma once

#include <memory>

#include "backends/backend.h"

/// The CPU back end: one set of kernels, compiled for several instruction sets and chosen at run
/// time, over repacked weights and a pool of threads.
namespace kamerton::cpu {

std::unique_ptr<Device> make_device();

}  // namespace kamerton::cpu
