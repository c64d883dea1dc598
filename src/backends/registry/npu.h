#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "backends/backend.h"
#include "backends/offload.h"

namespace kamerton {

/// The module that offers a MatrixOffload in place of devices.
inline constexpr std::string_view npu_module = "xdna";

/// The NPU, with the user's design. See OffloadOpener.
std::unique_ptr<MatrixOffload> open_npu(std::span<const std::filesystem::path> module_folders);

/// The state of each thing that the NPU needs, and then of its answer to a known product.
std::vector<Fact> examine_npu();

}  // namespace kamerton
