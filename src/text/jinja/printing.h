#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.h"

/// Values as text, the way Python writes them. The user's bytes stay marked.
namespace kamerton::jinja {

/// Python's `str`. An undefined value is empty.
void write_text(const Value& value, Text& output);
Value to_text(const Value& value);

/// Python's `repr`.
void write_representation(const Value& value, Text& output);

/// The options of Python's `json.dumps`.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<MarkedText> indent;
  MarkedText item_separator{", ", Origin::markup};
  MarkedText key_separator{": ", Origin::markup};
};

Value to_json(const Value& value, const JsonStyle& style);

/// A safe string, with HTML's special characters escaped unless it was safe already.
Value escape_html(const Value& value);

/// `pattern % values`, for %s, %r, %d, %i and %%.
Value format_percent(const Value& pattern, std::span<const Value> values);
/// `pattern.format(...)`, for {}, {0} and {name}.
Value format_braces(const Value& pattern, const Arguments& arguments);

}  // namespace kamerton::jinja
