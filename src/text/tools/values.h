#pragma once

#include <string>
#include <string_view>

#include "text/tools/text_stream.h"

/// Reading values as models write them: JSON, Python literals or Gemma's, with the usual slips.
/// Whatever they are given, these functions append valid JSON to `json` as they go, unless the text
/// ends first.
namespace kamerton::tools {

Parse skip_space(TextStream& text);
/// Takes nothing unless it finds the word.
Parse accept_after_space(TextStream& text, std::string_view word);
/// Appends the letters of a name, and finds it if there are any.
Parse read_name(TextStream& text, std::string& name);
/// Whether `read_name` would take all of `text`.
bool is_name(std::string_view text);

/// Finds nothing if the text ends inside the value.
Parse read_value(TextStream& text, std::string& json, int depth = 0);
/// Reads `key: value` or `key=value` pairs, and `closer` after them, as an object.
Parse read_members(TextStream& text, std::string& json, char closer);

/// Whether `text`, as it stands, can be a value inside other JSON.
bool is_json(std::string_view text);

/// Appends a byte of a JSON string.
void append_escaped(std::string& json, char byte);
std::string quote(std::string_view text);

}  // namespace kamerton::tools
