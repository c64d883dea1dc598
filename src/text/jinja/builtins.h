#pragma once

#include <string_view>

#include "text/jinja/value.h"

/// Jinja's filters, tests and global functions, with those that `transformers` adds.
namespace kamerton::jinja {

/// Throw Fault for an unknown name.
Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& value, const Arguments& arguments);

/// Null for an unknown name.
Function find_global(std::string_view name);
/// The filters that walk over a sequence.
Function find_sequence_filter(std::string_view name);

/// What `dict(...)` and `namespace(...)` hold.
Dict make_dict(const Arguments& arguments);

}  // namespace kamerton::jinja
