#pragma once

#include <string_view>

#include "models/model_reader.h"

/// Whether a projector belongs to a language model. `projector` reads one tower's keys.
namespace kamerton {

/// Throws UnsupportedError, saying why it does not.
[[noreturn]] void throw_mismatch(const ModelReader& projector, const Metadata& language_model,
                                 std::string_view reason);

/// Does so, with both widths, unless the tower's rows are as wide as the model's.
void require_same_width(const ModelReader& projector, const Metadata& language_model);

}  // namespace kamerton
