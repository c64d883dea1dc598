#include "text/tools/tool_grammar.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "text/grammar/automaton.h"
#include "text/grammar/regex.h"
#include "text/grammar/text_rules.h"
#include "text/tools/harmony_grammar.h"
#include "text/tools/values.h"

namespace kamerton {
namespace {

using namespace grammar;  // NOLINT(google-build-using-namespace)

class CallGrammar {
 public:
  explicit CallGrammar(ToolFormat format) : format_(format), markers_(tool_markers(format)) {}

  Grammar build(std::span<const Tool> tools, bool parallel, bool optional) && {
    Pattern any_call = choice();
    for (const Tool& tool : tools) {
      any_call.parts.push_back(call(tool));
    }
    Pattern root = reply(builder_.share(any_call), parallel ? unbounded : 0);
    if (optional && format_ == ToolFormat::harmony) {
      root = choice(builder_.include(any_final_message().automaton()), std::move(root));
    } else if (optional) {
      root = sequence(content(), maybe(std::move(root)));
    }
    return {std::move(builder_).finish(root), markers()};
  }

 private:
  [[nodiscard]] std::vector<std::string_view> markers() const {
    if (format_ == ToolFormat::harmony) {
      return harmony_markers();
    }
    std::vector<std::string_view> all{markers_.open, markers_.arguments, markers_.close};
    // The grammars of these two leave out their other markers.
    if (format_ != ToolFormat::deepseek && format_ != ToolFormat::mistral_list) {
      all.insert(all.end(), markers_.others.begin(), markers_.others.end());
    }
    return all;
  }

  Pattern content() {
    std::vector<std::string_view> openings{markers_.open};
    if (format_ == ToolFormat::deepseek) {
      openings.push_back(deepseek_markers.front());
    }
    return text_without(openings, builder_);
  }

  [[nodiscard]] Pattern reply(const Pattern& one, std::uint32_t more) const {
    const auto several = [&](const Pattern& item, std::string_view separator) {
      return more == 0 ? item : sequence(item, repeat(sequence(literal(separator), item), 0, more));
    };
    const Pattern open = literal(markers_.open);
    const Pattern close = literal(markers_.close);
    // Templates close their reasoning with these.
    const Pattern line_breaks = repeat(literal("\n"), 0, 2);
    switch (format_) {
      case ToolFormat::llama3:
      case ToolFormat::harmony:
        return one;  // Their templates take one call in a turn.
      case ToolFormat::gemma:
        return several(sequence(open, one, close), "");
      case ToolFormat::glm:
        return several(sequence(line_break(), open, one, line_break(), close), "");
      case ToolFormat::lfm:
      case ToolFormat::mistral_list:
        return sequence(open, literal("["), several(one, ", "), literal("]"), close);
      case ToolFormat::nemotron:
        return sequence(line_breaks, open, literal("["), several(one, ", "), literal("]"), close);
      case ToolFormat::deepseek_v31:
        return sequence(open, several(one, ""), close);
      case ToolFormat::mistral_args:
        return several(sequence(open, one), "");
      default:
        return sequence(line_breaks,
                        several(sequence(open, literal("\n"), one, literal("\n"), close), "\n"));
    }
  }

  Pattern call(const Tool& tool) {
    switch (format_) {
      case ToolFormat::qwen_xml:
        return xml_call(tool);
      case ToolFormat::lfm:
        return python_call(tool);
      case ToolFormat::gemma:
        return sequence(literal("call:" + bare_name(tool)),
                        include(LooseSchema(tool.schema).object(gemma_quote)));
      case ToolFormat::glm:
        return glm_call(tool);
      case ToolFormat::harmony:
        return harmony_call(tool);
      case ToolFormat::deepseek_v31:
        return deepseek_call(tool);
      case ToolFormat::mistral_args:
        return sequence(literal(bare_name(tool)),
                        maybe(sequence(literal(mistral_id_marker), read_regex(R"(^\w{9}$)"))),
                        literal(markers_.arguments), arguments(tool));
      default:
        const std::string key = format_ == ToolFormat::llama3 ? "parameters" : "arguments";
        return sequence(literal("{\"name\": " + tools::quote(tool.name) + ", \"" + key + "\": "),
                        arguments(tool), literal("}"));
    }
  }

  /// With no quotes or tag around it, a name must not pass for the start of something else.
  static const std::string& bare_name(const Tool& tool) {
    if (tool.name.find_first_of(" \t\r\n[{<") == 0) {
      throw ArgumentError(
          "this model cannot call the tool {}, whose name starts with a space or a bracket; "
          "rename it",
          tools::quote(tool.name));
    }
    return tool.name;
  }

  Pattern xml_call(const Tool& tool) {
    Pattern pattern = sequence(literal("<function=" + tool.name + ">\n"));
    LooseSchema schema(tool.schema);
    for (const PropertyOutline& parameter : tool.parameters.properties) {
      Pattern element = sequence(literal("<parameter=" + parameter.name + ">\n"),
                                 include(schema.property(parameter.name, "</parameter>")),
                                 literal("\n</parameter>\n"));
      pattern.parts.push_back(repeat(std::move(element), parameter.required ? 1 : 0, 1));
    }
    return sequence(std::move(pattern), literal("</function>"));
  }

  /// GLM-4.5 has one between its tags, and later models have none.
  static Pattern line_break() { return maybe(literal("\n")); }

  Pattern glm_call(const Tool& tool) {
    const auto& [open_key, close_key, open_value, close_value] = glm_markers;
    Pattern pattern = sequence(literal(bare_name(tool)));
    LooseSchema schema(tool.schema);
    for (const PropertyOutline& parameter : tool.parameters.properties) {
      Pattern element =
          sequence(line_break(), literal(open_key), literal(parameter.name), literal(close_key),
                   line_break(), literal(open_value),
                   include(schema.property(parameter.name, close_value)), literal(close_value));
      pattern.parts.push_back(repeat(std::move(element), parameter.required ? 1 : 0, 1));
    }
    return pattern;
  }

  Pattern deepseek_call(const Tool& tool) {
    const auto& [open_all, close_all, open_one, close_one, separator] = deepseek_markers;
    return sequence(literal(open_one), literal(bare_name(tool)), literal(separator),
                    arguments(tool), literal(close_one));
  }

  /// From after the role, which the prompt has.
  Pattern harmony_call(const Tool& tool) {
    const Pattern recipient = sequence(literal(harmony::recipient), literal(harmony::functions),
                                       literal(bare_name(tool)));
    const Pattern channel = sequence(literal(harmony::channel), literal("commentary"));
    return sequence(
        choice(sequence(channel, recipient), sequence(recipient, channel)),
        maybe(sequence(literal(" "), maybe(literal(harmony::constrain)), literal("json"))),
        literal(harmony::message), arguments(tool));
  }

  Pattern python_call(const Tool& tool) {
    // From the last parameter back: the rest with a comma before each, and with none before the
    // first.
    Pattern rest = sequence();
    Pattern first = sequence();
    LooseSchema schema(tool.schema);
    for (const auto& parameter : std::views::reverse(tool.parameters.properties)) {
      const std::string key =
          tools::is_name(parameter.name) ? parameter.name : tools::quote(parameter.name);
      const Pattern entry = builder_.share(
          sequence(literal(key + "="), include(schema.property(parameter.name, {}))));
      first = builder_.share(choice(sequence(entry, rest), parameter.required ? choice() : first));
      rest = builder_.share(
          choice(sequence(literal(", "), entry, rest), parameter.required ? choice() : rest));
    }
    return sequence(literal(bare_name(tool) + "("), first, literal(")"));
  }

  Pattern arguments(const Tool& tool) { return include(LooseSchema(tool.schema).object()); }

  /// Most parameters are plain strings or numbers, and share a rule.
  Pattern include(Automaton automaton) {
    for (const auto& [earlier, rule] : included_) {
      if (earlier == automaton) {
        return rule;
      }
    }
    Pattern rule = builder_.include(automaton);
    included_.emplace_back(std::move(automaton), rule);
    return rule;
  }

  ToolFormat format_;
  ToolMarkers markers_;
  Builder builder_{"the list of tools"};
  std::vector<std::pair<Automaton, Pattern>> included_;
};

}  // namespace

Grammar tool_call_grammar(ToolFormat format, std::span<const Tool> tools, bool parallel) {
  return CallGrammar(format).build(tools, parallel, false);
}

Grammar optional_call_grammar(ToolFormat format, std::span<const Tool> tools, bool parallel) {
  return CallGrammar(format).build(tools, parallel, true);
}

}  // namespace kamerton
