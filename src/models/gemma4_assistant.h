#pragma once

#include <span>

#include "models/model.h"

namespace kamerton {

bool is_gemma4_assistant(const Metadata& metadata);

/// The model, with such a file as its draft head. Its own results do not change. Throws
/// ArgumentError for the assistant of another model, and otherwise as `build_model` does.
Model add_gemma4_assistant(const Model& model, const Metadata& metadata,
                           std::span<const Tensor> tensors);

}  // namespace kamerton
