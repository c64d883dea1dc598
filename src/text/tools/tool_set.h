#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kamerton {

/// How a model writes a call of `f` with the argument `x`.
enum class ToolFormat {
  hermes,        ///< <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
  qwen_xml,      ///< <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
  lfm,           ///< <|tool_call_start|>[f(x=1)]<|tool_call_end|>
  llama3,        ///< {"name": "f", "parameters": {"x": 1}}
  mistral_list,  ///< [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
  mistral_args,  ///< [TOOL_CALLS]f[ARGS]{"x": 1}
};

/// The format that a chat template writes, or nothing if it has none that we know.
std::optional<ToolFormat> detect_tool_format(std::string_view template_source);

/// The fixed texts of a format. A vocabulary may count any of them as a control token.
struct ToolMarkers {
  std::string_view open;
  std::string_view arguments;  ///< May be empty, as may `close`.
  std::string_view close;

  [[nodiscard]] bool contains(std::string_view text) const {
    return !text.empty() && (text == open || text == arguments || text == close);
  }
};

ToolMarkers tool_markers(ToolFormat format);

struct ToolParameter {
  std::string name;
  std::string schema;              ///< As JSON, with the tool's definitions.
  std::vector<std::string> types;  ///< Those that the schema names, in any of its alternatives.
  std::vector<std::string> texts;  ///< The strings of its `enum`.
  bool required = false;
};

struct Tool {
  std::string name;
  std::string schema;  ///< Of the arguments, as JSON.
  std::vector<ToolParameter> parameters;

  /// Null if there is none of that name, as for `find_tool`.
  [[nodiscard]] const ToolParameter* find(std::string_view parameter) const;
};

/// Reads Conversation::tools. Throws ArgumentError for a tool that is not an object with a name,
/// but never for its schema.
std::vector<Tool> read_tools(std::span<const std::string> definitions);
const Tool* find_tool(std::span<const Tool> tools, std::string_view name);

}  // namespace kamerton
