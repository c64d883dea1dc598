#pragma once

#include <string>

#include "server/fields.h"

/// The content of messages, in the parts of any chat dialect. All throw ArgumentError, naming the
/// field.
namespace kamerton::server {

/// A string, nothing, or a list of parts that all hold text.
std::string read_text(const Field& content);
/// The text of one such part.
std::string read_text_part(const Field& part);

/// What a tool returned, with a note in place of each part that the model cannot read. The client
/// did not choose those, and will send them again with every turn.
std::string read_tool_result(const Field& content);

}  // namespace kamerton::server
