#include "server/chat_tools.h"

#include <algorithm>

#include "server/call.h"

namespace kamerton::server {
namespace {

constexpr std::string_view input_key = "input";

std::string describe_function(const Field& tool, const Json& schema) {
  const Object function{{"name", tool["name"].text()},
                        {"description", tool["description"].text_or("")},
                        {"parameters", schema}};
  return Object{{"type", "function"}, {"function", function}}.text();
}

/// The chat dialect nests an object's details under its type's name, and Responses does not.
Field details_of(const Field& object, std::string_view type) {
  return object[type] ? object[type] : object;
}

Field name_of(const Field& tool) {
  return details_of(details_of(tool, "function"), "custom")["name"];
}

}  // namespace

std::string read_tool(const Field& tool, std::string_view schema_key) {
  const Field schema = tool[schema_key];
  return describe_function(
      tool, Json::verbatim(schema ? schema.dump_object() : R"({"type":"object","properties":{}})"));
}

std::string read_arguments(const Field& arguments) {
  return arguments.is_object() ? arguments.dump() : arguments.text_or("{}");
}

std::string read_custom_tool(const Field& tool) {
  Object input{{"type", "string"}};
  const Field format = tool["format"];
  if (format && format["type"].word({"text", "grammar"}) == "grammar") {
    const Field grammar = details_of(format, "grammar");
    const std::string& definition = grammar["definition"].text();
    if (grammar["syntax"].word({"lark", "regex"}) == "regex") {
      const std::size_t start = definition.starts_with('^') ? 1 : 0;
      const std::size_t end = definition.ends_with('$') && !definition.ends_with("\\$") ? 1 : 0;
      input.add("pattern",
                fmt::format("^(?:{})$", definition.substr(start, definition.size() - start - end)));
    } else {
      note_unused("beyond being shown to the model, a tool's grammar in", "lark");
      input.add("description", "Text that follows this Lark grammar:\n" + definition);
    }
  }
  return describe_function(tool, Object{{"type", "object"},
                                        {"properties", Object{{input_key, input}}},
                                        {"required", Array().add(input_key)}});
}

std::string read_custom_arguments(const Field& input) {
  return Object{{input_key, input.text()}}.text();
}

std::string custom_input(const std::string& arguments) {
  for (const char* ending : {"", "}", "\"}"}) {
    try {
      // A model may give the one parameter another name.
      const Field object = Field::parse(arguments + ending);
      const auto members = object.members();
      const Field input = members.size() == 1 ? members.front().second : object[input_key];
      if (!input) {
        return members.empty() ? "" : arguments;
      }
      return input.is_text() ? input.text() : input.dump();
    } catch (const ArgumentError&) {
      continue;
    }
  }
  return arguments;
}

ToolChoice read_tool_choice(const Field& body) {
  using Mode = ToolChoice::Mode;
  ToolChoice choice{.parallel = body["parallel_tool_calls"].boolean_or(true),
                    .strict = has_strict_tool(body["tools"])};
  const Field field = body["tool_choice"];
  if (!field.is_object()) {
    if (field && field.word({"auto", "none", "required"}) != "auto") {
      choice.mode = field.text() == "none" ? Mode::none : Mode::required;
    }
  } else if (field["type"] &&
             field["type"].word({"function", "custom", "allowed_tools"}) == "allowed_tools") {
    const Field allowed = details_of(field, "allowed_tools");
    if (allowed["mode"] && allowed["mode"].word({"auto", "required"}) == "required") {
      choice.mode = Mode::required;
    }
    choice.allowed.emplace();
    for (const Field& tool : allowed["tools"].items()) {
      if (const std::string type = tool["type"].text_or("function");
          type == "function" || type == "custom") {
        choice.allowed->push_back(name_of(tool).text());
      }
    }
  } else {
    choice.mode = Mode::required;
    choice.name = name_of(field).text();
  }
  return choice;
}

bool has_strict_tool(const Field& tools) {
  return std::ranges::any_of(tools.items(), [](const Field& tool) {
    return details_of(tool, "function")["strict"].boolean_or(false) ||
           has_strict_tool(tool["tools"]);
  });
}

}  // namespace kamerton::server
