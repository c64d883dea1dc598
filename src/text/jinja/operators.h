#pragma once

#include <cstddef>
#include <string_view>

#include "text/jinja/value.h"

/// Python's operators, and Jinja's rules for looking things up.
namespace kamerton::jinja {

/// One of + - * / // % ** ~.
Value calculate(std::string_view symbol, const Value& left, const Value& right);
/// One of == != < <= > >= in, or "not in".
bool holds(std::string_view symbol, const Value& left, const Value& right);
Value negate(const Value& value);

/// `value.name`: a method, or else an item.
Value get_attribute(const Value& value, std::string_view name);
/// `value[key]`: an item, or else a method.
Value get_item(const Value& value, const Value& key);
Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step);

std::size_t length(const Value& value);
/// What a loop over `value` visits, as a list value.
Value iterate(const Value& value);
/// A dict's (key, value) tuples.
List pairs(const Dict& dict, List::Flavor flavor);

}  // namespace kamerton::jinja
