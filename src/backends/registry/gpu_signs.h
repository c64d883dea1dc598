#pragma once

#include <string>

namespace kamerton {

/// What suggests, without opening a driver, that Vulkan, OpenCL or Level Zero reaches a GPU.
/// Empty if nothing does. The text changes when a card or a driver comes or goes.
std::string gpu_signs();

}  // namespace kamerton
