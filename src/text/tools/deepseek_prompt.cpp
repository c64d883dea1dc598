#include "text/tools/deepseek_prompt.h"

#include "text/chat/template_values.h"
#include "text/jinja/template.h"

namespace kamerton::deepseek {

MarkedText describe_tools(const std::vector<std::string>& tools) {
  // The model was trained on these very words.
  static const jinja::Template description(
      R"(## Tools
You have access to the following tools:

{% for tool in tools %}
{% set function = tool.function | default(tool) %}
### {{ function.name }}
Description: {{ function.description }}

Parameters: {{ function.parameters | default({}) | tojson }}

{% endfor %}
IMPORTANT: ALWAYS adhere to this exact format for tool use:
<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments<｜tool▁call▁end｜>{additional_tool_calls}<｜tool▁calls▁end｜>

Where:
- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, chain them directly without separators or spaces)",
      "the template for DeepSeek's tools");
  jinja::Dict variables;
  variables.set("tools", tools_value(tools));
  return description.render(variables);
}

MarkedText spell_calls(const ChatMessage& message) {
  static const jinja::Template calls(
      "<｜tool▁calls▁begin｜>{% for call in messages[0].tool_calls %}"
      "<｜tool▁call▁begin｜>{{ call.function.name }}"
      "<｜tool▁sep｜>{{ call.function.arguments | tojson }}<｜tool▁call▁end｜>"
      "{% endfor %}<｜tool▁calls▁end｜>",
      "the template for DeepSeek's calls");
  jinja::Dict variables;
  variables.set("messages", messages_value({message}, {}));
  return calls.render(variables);
}

}  // namespace kamerton::deepseek
