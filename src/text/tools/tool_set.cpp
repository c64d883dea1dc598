#include "text/tools/tool_set.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/chat/harmony.h"

namespace kamerton {
namespace {

using Json = nlohmann::ordered_json;

/// The member `key`, or null if there is none.
const Json& member(const Json& object, const char* key) {
  static const Json none;
  return object.is_object() && object.contains(key) ? object[key] : none;
}

Tool read_tool(const std::string& definition, std::size_t index) {
  const Json outer = Json::parse(definition, nullptr, false);
  const Json& function = member(outer, "function").is_object() ? outer["function"] : outer;
  if (!member(function, "name").is_string() ||
      function["name"].get_ref<const std::string&>().empty()) {
    throw ArgumentError("tool {} has no name; give each tool as a JSON object with one", index);
  }
  Json arguments = member(function, "parameters");
  if (!arguments.is_object()) {
    arguments = {{"properties", Json::object()}};
  }
  arguments["type"] = "object";
  const std::string schema = arguments.dump();
  return {function["name"].get<std::string>(), schema, grammar::LooseSchema(schema).outline()};
}

}  // namespace

std::optional<ToolFormat> detect_tool_format(std::string_view template_source) {
  // In order: a later sign also occurs in the templates of an earlier format.
  constexpr std::array<std::pair<std::string_view, ToolFormat>, 12> signs{{
      {harmony::channel, ToolFormat::harmony},
      {"<|tool_call>", ToolFormat::gemma},
      {glm_markers.front(), ToolFormat::glm},
      {"<function=", ToolFormat::qwen_xml},
      {"<|tool_call_start|>", ToolFormat::lfm},
      {"List of tools: ", ToolFormat::lfm},
      {"<TOOLCALL>", ToolFormat::nemotron},
      {"[ARGS]", ToolFormat::mistral_args},
      {"[TOOL_CALLS]", ToolFormat::mistral_list},
      {"\"parameters\": dictionary of argument", ToolFormat::llama3},
      {deepseek_markers.front(), ToolFormat::deepseek},
      {"<tool_call>", ToolFormat::hermes},
  }};
  const auto has = [&](std::string_view sign) {
    return template_source.find(sign) != std::string_view::npos;
  };
  for (const auto& [sign, format] : signs) {
    if (has(sign)) {
      // Before V3.1, DeepSeek put the arguments in a code fence.
      return format == ToolFormat::deepseek && !has("```") ? ToolFormat::deepseek_v31 : format;
    }
  }
  return std::nullopt;
}

ToolMarkers tool_markers(ToolFormat format) {
  switch (format) {
    case ToolFormat::lfm:
      return {"<|tool_call_start|>", "", "<|tool_call_end|>"};
    case ToolFormat::llama3:
      return {"<|python_tag|>", "", ""};
    case ToolFormat::mistral_list:
    case ToolFormat::mistral_args:
      return {"[TOOL_CALLS]", "[ARGS]", "", {&mistral_id_marker, 1}};
    case ToolFormat::deepseek:
      return {"<tool_call>", "", "</tool_call>", deepseek_markers};
    case ToolFormat::deepseek_v31:
      return {deepseek_markers[0], "", deepseek_markers[1], std::span(deepseek_markers).subspan(2)};
    case ToolFormat::gemma:
      return {"<|tool_call>", "", "<tool_call|>", {&gemma_quote, 1}};
    case ToolFormat::glm:
      return {"<tool_call>", "", "</tool_call>", glm_markers};
    case ToolFormat::harmony:
      return {harmony::reply_start, "", ""};
    case ToolFormat::nemotron:
      return {"<TOOLCALL>", "", "</TOOLCALL>"};
    default:
      return {"<tool_call>", "", "</tool_call>"};
  }
}

const grammar::ValueOutline& Tool::outline_of(std::string_view parameter) const {
  const auto found =
      std::ranges::find(parameters.properties, parameter, &grammar::PropertyOutline::name);
  return found != parameters.properties.end() ? found->value : parameters.others;
}

std::vector<Tool> read_tools(std::span<const std::string> definitions) {
  std::vector<Tool> tools;
  for (const std::string& definition : definitions) {
    tools.push_back(read_tool(definition, tools.size()));
  }
  return tools;
}

const Tool* find_tool(std::span<const Tool> tools, std::string_view name) {
  const auto found = std::ranges::find(tools, name, &Tool::name);
  return found != tools.end() ? &*found : nullptr;
}

}  // namespace kamerton
