#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

#include "hub/convert/source_model.h"

namespace kamerton::hub {

/// Passes a tensor's bytes in `format` to `sink`, in order, a few megabytes for each thread at a
/// time. Throws FileError, naming `input`, for a value that is not finite, and ArgumentError for
/// one that `format` cannot hold.
void transcode(const SourceTensor& source, WeightFormat format, int threads, std::string_view input,
               const std::function<void(std::span<const std::byte>)>& sink);

}  // namespace kamerton::hub
