#pragma once

#include "backends/registry/modules.h"

namespace kamerton {

/// The module that decodes recordings and images, which the first call opens. Throws
/// UnsupportedError if it is not installed, and DeviceError if it does not load.
const Module& ffmpeg_module();

}  // namespace kamerton
