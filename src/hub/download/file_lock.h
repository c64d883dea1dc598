#pragma once

#include <filesystem>
#include <string_view>

#include "base/descriptor.h"

namespace kamerton::hub {

/// Waits for an exclusive lock, which lasts until the descriptor closes or the process dies. It is
/// the kind that `huggingface_hub` takes. `task` names what another holder is doing, for the log.
[[nodiscard]] Descriptor lock_file(const std::filesystem::path& path, std::string_view task);

}  // namespace kamerton::hub
