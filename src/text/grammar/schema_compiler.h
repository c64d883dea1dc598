#pragma once

#include <span>
#include <string_view>

#include "text/grammar/automaton.h"
#include "text/grammar/conjunction.h"
#include "text/grammar/notation.h"

namespace kamerton::grammar {

/// Throws ArgumentError for a source that is not JSON, or is too large.
Json parse_schema(std::string_view source);

/// The texts that are valid under any of `schemas`. Throws ArgumentError, and as
/// `Document::refuse`.
Automaton compile_schemas(Document& document, std::span<const Conjunction> schemas,
                          const Notation& notation = {});

}  // namespace kamerton::grammar
