#pragma once

#include <span>
#include <string_view>

#include "text/grammar/automaton.h"
#include "text/grammar/conjunction.h"

namespace kamerton::grammar {

/// Throws ArgumentError for a source that is not JSON, or is too large.
Json parse_schema(std::string_view source);

/// The JSON texts that are valid under any of `schemas`. With a `terminator`, a value that is a
/// string is written bare, and does not hold it. Throws ArgumentError, and as `Document::refuse`.
Automaton compile_schemas(Document& document, std::span<const Conjunction> schemas,
                          std::string_view terminator = {});

}  // namespace kamerton::grammar
