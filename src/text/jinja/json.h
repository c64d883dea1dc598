#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace kamerton::jinja {

/// Reads JSON as Python does, with every string, keys too, marked as `origin`. Throws ArgumentError
/// with a message that starts with `name`.
Value parse_json(std::string_view json, Origin origin, std::string_view name);

}  // namespace kamerton::jinja
