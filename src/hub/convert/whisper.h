#pragma once

#include "formats/json_view.h"
#include "hub/convert/tensor_mapper.h"

namespace kamerton::hub {

/// Sets the keys and maps the tensors. Its config.json has none of a text model's settings.
void convert_whisper(const JsonView& config, TensorMapper& tensors, Metadata& metadata);

/// Records the heads that generation_config.json names for word times, if it names any.
void convert_alignment_heads(const JsonView& config, const JsonView& generation,
                             Metadata& metadata);

}  // namespace kamerton::hub
