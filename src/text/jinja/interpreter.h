#pragma once

#include "text/jinja/syntax.h"
#include "text/marked_text.h"

namespace kamerton::jinja {

/// Runs a template within a Budget. Throws Fault, and leaves in `line` where.
MarkedText interpret(const Block& block, const Dict& variables, int& line);

}  // namespace kamerton::jinja
