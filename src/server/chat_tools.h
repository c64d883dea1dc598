#pragma once

#include <string>
#include <string_view>

#include "server/fields.h"
#include "text/tools/tool_choice.h"

/// Tools and their calls, as the chat dialects give them. Those that read a field throw
/// ArgumentError, naming it.
namespace kamerton::server {

/// A tool as templates expect it, from an object with a name, a description and a `schema_key`.
std::string read_tool(const Field& tool, std::string_view schema_key);
/// A JSON object, or a string that holds one or the start of one.
std::string read_arguments(const Field& arguments);

/// OpenAI's custom tools take free text. The model sees each as a function of one string.
std::string read_custom_tool(const Field& tool);
/// The arguments of a call of that function, from the tool's input.
std::string read_custom_arguments(const Field& input);
/// The reverse, for arguments that the model wrote. They may be cut off.
std::string custom_input(const std::string& arguments);

/// OpenAI's `tool_choice` and `parallel_tool_calls`.
ToolChoice read_tool_choice(const Field& body);
/// Whether any tool in a list is marked `strict`.
bool has_strict_tool(const Field& tools);

}  // namespace kamerton::server
