#include "text/tools/tool_set.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace kamerton {
namespace {

using Json = nlohmann::ordered_json;

/// The member `key`, or null if there is none.
const Json& member(const Json& object, const char* key) {
  static const Json none;
  return object.is_object() && object.contains(key) ? object[key] : none;
}

/// Appends `value` if it is a string, and otherwise the strings among its elements.
void collect_strings(const Json& value, std::vector<std::string>& strings) {
  for (const Json& element : value) {
    if (element.is_string()) {
      strings.push_back(element.get<std::string>());
    }
  }
}

ToolParameter read_parameter(const std::string& name, Json schema, const Json& arguments) {
  ToolParameter parameter{.name = name};
  collect_strings(member(schema, "type"), parameter.types);
  for (const char* keyword : {"anyOf", "oneOf"}) {
    for (const Json& alternative : member(schema, keyword)) {
      collect_strings(member(alternative, "type"), parameter.types);
    }
  }
  collect_strings(member(schema, "enum"), parameter.texts);
  if (parameter.types.empty() && !parameter.texts.empty()) {
    parameter.types = {"string"};
  }
  const Json& required = member(arguments, "required");
  parameter.required = std::ranges::any_of(required, [&](const Json& key) { return key == name; });
  for (const char* keyword : {"$defs", "definitions"}) {
    if (schema.is_object() && arguments.contains(keyword) &&
        schema.dump().find("$ref") != std::string::npos) {
      schema[keyword] = arguments[keyword];
    }
  }
  parameter.schema = schema.dump();
  return parameter;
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
  Tool tool{function["name"].get<std::string>(), arguments.dump()};
  if (const Json& properties = member(arguments, "properties"); properties.is_object()) {
    for (auto property = properties.begin(); property != properties.end(); ++property) {
      tool.parameters.push_back(read_parameter(property.key(), property.value(), arguments));
    }
  }
  return tool;
}

}  // namespace

std::optional<ToolFormat> detect_tool_format(std::string_view template_source) {
  // In order: a later sign also occurs in the templates of an earlier format.
  constexpr std::array<std::pair<std::string_view, ToolFormat>, 7> signs{{
      {"<function=", ToolFormat::qwen_xml},
      {"<|tool_call_start|>", ToolFormat::lfm},
      {"List of tools: [", ToolFormat::lfm},
      {"[ARGS]", ToolFormat::mistral_args},
      {"[TOOL_CALLS]", ToolFormat::mistral_list},
      {"\"parameters\": dictionary of argument", ToolFormat::llama3},
      {"<tool_call>", ToolFormat::hermes},
  }};
  const auto has = [&](std::string_view sign) {
    return template_source.find(sign) != std::string_view::npos;
  };
  for (const auto& [sign, format] : signs) {
    // GLM has Hermes' marker around a format of its own.
    if (has(sign) && !has("<arg_key>")) {
      return format;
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
      return {"[TOOL_CALLS]", "[ARGS]", ""};
    default:
      return {"<tool_call>", "", "</tool_call>"};
  }
}

const ToolParameter* Tool::find(std::string_view parameter) const {
  const auto found = std::ranges::find(parameters, parameter, &ToolParameter::name);
  return found != parameters.end() ? &*found : nullptr;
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
