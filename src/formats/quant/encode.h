#pragma once

#include <cstddef>
#include <span>

#include "formats/quant/weight_format.h"

namespace kamerton {

/// NaN if any weight is.
float largest_magnitude(std::span<const float> weights);

/// Encodes whole blocks without allocating. `packed` has `packed_bytes(format, weights.size())`
/// bytes and needs no alignment.
///
/// The float formats round to nearest and keep infinities and NaNs. A quantised format throws
/// ArgumentError for those, and for a weight too large for its 16-bit scale. The 32-weight formats
/// give the same bytes as the `gguf` Python package; the K-quants search for the least squared
/// error. A coded format throws UnsupportedError.
void encode_weights(WeightFormat format, std::span<const float> weights,
                    std::span<std::byte> packed);

}  // namespace kamerton
