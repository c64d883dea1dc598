#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/call.h"

/// The parts of a conversation that the chat dialects share. All throw ArgumentError, naming the
/// field.
namespace kamerton::server {

/// Holds a reply to the format {"type": "text" | "json_object" | "json_schema"}, if there is one.
void read_format(const Field& format, ReplyOptions& options);

/// "auto", "none", "required", or an object that names a tool; and `parallel_tool_calls`.
ToolChoice read_tool_choice(const Field& body);

/// A string, nothing, or a list of parts that are all text.
std::string read_text(const Field& content);
/// The text of one such part.
std::string read_text_part(const Field& part);

Role read_role(const Field& role);
/// A JSON object, or a string that holds one or the start of one.
std::string read_arguments(const Field& arguments);

/// A tool as templates expect it, from an object with a name, a description and a `schema_key`.
std::string read_tool(const Field& tool, std::string_view schema_key);

/// Whether OpenAI's reasoning effort turns reasoning on or off, if it is given.
std::optional<bool> read_effort(const Field& effort);

/// Completes a conversation whose messages and tools have been read. `thinking` is what the
/// dialect's own fields say about reasoning.
void complete_conversation(const Call& call, std::optional<bool> thinking,
                           Conversation& conversation);

}  // namespace kamerton::server
