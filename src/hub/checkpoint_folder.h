#pragma once

#include <filesystem>

#include "hub/progress.h"

namespace kamerton::hub {

/// The GGUF file of a folder that `transformers` saved, or any other path as it is. The folder is
/// converted into our cache once, and again whenever its files change.
std::filesystem::path as_model_file(const std::filesystem::path& path,
                                    const ProgressCallback& progress);

/// The same for such a folder's vision tower. Empty for any other path, and with a warning if the
/// tower cannot be converted.
std::filesystem::path as_projector_file(const std::filesystem::path& path,
                                        const ProgressCallback& progress);

}  // namespace kamerton::hub
