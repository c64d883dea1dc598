#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/loose_schema.h"

namespace kamerton {

/// How a model writes a call of `f` with the argument `x`.
enum class ToolFormat {
  hermes,        ///< <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
  qwen_xml,      ///< <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
  lfm,           ///< <|tool_call_start|>[f(x=1)]<|tool_call_end|>
  llama3,        ///< {"name": "f", "parameters": {"x": 1}}
  mistral_list,  ///< [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
  mistral_args,  ///< [TOOL_CALLS]f[ARGS]{"x": 1}, perhaps with [CALL_ID]abc123XYZ after the name
  deepseek,      ///< As `hermes`, which prompts ask for, or in the tokens of `deepseek_markers`
  gemma,         ///< <|tool_call>call:f{x:1}<tool_call|>, with `gemma_quote` around strings
  glm,           ///< <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>
  harmony,       ///< <|start|>assistant to=functions.f<|channel|>commentary<|message|>{"x": 1}
  nemotron,      ///< <TOOLCALL>[{"name": "f", "arguments": {"x": 1}}]</TOOLCALL>
  deepseek_v31,  ///< f, a separator and {"x": 1}, within the other `deepseek_markers`
};

/// The format that a chat template writes, or nothing if it has none that we know.
std::optional<ToolFormat> detect_tool_format(std::string_view template_source);

inline constexpr std::string_view mistral_id_marker = "[CALL_ID]";
inline constexpr std::string_view gemma_quote = "<|\"|>";

/// Around an argument's key, and around its value.
inline constexpr auto glm_markers =
    std::to_array<std::string_view>({"<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"});

/// Around all of a reply's calls, around each one, and inside it.
inline constexpr auto deepseek_markers = std::to_array<std::string_view>(
    {"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>",
     "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"});

/// The fixed texts of a format. A vocabulary may count any of them as a control token.
struct ToolMarkers {
  std::string_view open;
  std::string_view arguments;  ///< May be empty, as may `close`.
  std::string_view close;
  std::span<const std::string_view> others;

  [[nodiscard]] bool contains(std::string_view text) const {
    return !text.empty() && (text == open || text == arguments || text == close ||
                             std::ranges::count(others, text) > 0);
  }
};

ToolMarkers tool_markers(ToolFormat format);

struct Tool {
  std::string name;
  std::string schema;  ///< Of the arguments, as JSON.
  grammar::ObjectOutline parameters;

  /// What the schema allows a parameter to be, whether or not it lists it.
  [[nodiscard]] const grammar::ValueOutline& outline_of(std::string_view parameter) const;
};

/// Reads Conversation::tools. Throws ArgumentError for a tool that is not an object with a name,
/// but never for its schema.
std::vector<Tool> read_tools(std::span<const std::string> definitions);
/// Null if there is none of that name.
const Tool* find_tool(std::span<const Tool> tools, std::string_view name);

}  // namespace kamerton
