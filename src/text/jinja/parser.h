#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace kamerton::jinja {

/// Throws Fault, and leaves in `line` where.
Block parse(std::string_view source, int& line);

}  // namespace kamerton::jinja
