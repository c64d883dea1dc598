#pragma once

#include <cstdint>

namespace kamerton {

/// An index into a model's vocabulary.
using Token = std::int32_t;

}  // namespace kamerton
