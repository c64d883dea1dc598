#pragma once

#include <string_view>

namespace kamerton::gpu {

/// The text of a file in kernels/, which the build embeds.
std::string_view source_of(std::string_view file);

}  // namespace kamerton::gpu
