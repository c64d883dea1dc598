#include "text/tools/tool_grammar.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "text/grammar/automaton.h"
#include "text/tools/values.h"

namespace kamerton {
namespace {

using namespace grammar;  // NOLINT(google-build-using-namespace)

class CallGrammar {
 public:
  explicit CallGrammar(ToolFormat format) : format_(format), markers_(tool_markers(format)) {}

  Grammar build(std::span<const Tool> tools, bool parallel) && {
    Pattern any_call = choice();
    for (const Tool& tool : tools) {
      any_call.parts.push_back(call(tool));
    }
    const Pattern root = reply(builder_.share(any_call), parallel ? unbounded : 0);
    return {std::move(builder_).finish(root), {markers_.open, markers_.arguments, markers_.close}};
  }

 private:
  [[nodiscard]] Pattern reply(const Pattern& one, std::uint32_t more) const {
    const auto several = [&](const Pattern& item, std::string_view separator) {
      return more == 0 ? item : sequence(item, repeat(sequence(literal(separator), item), 0, more));
    };
    const Pattern open = literal(markers_.open);
    const Pattern close = literal(markers_.close);
    switch (format_) {
      case ToolFormat::llama3:
        return one;  // Its template takes one call in a turn.
      case ToolFormat::lfm:
      case ToolFormat::mistral_list:
        return sequence(open, literal("["), several(one, ", "), literal("]"), close);
      case ToolFormat::mistral_args:
        return several(sequence(open, one), "");
      default:
        // Templates close their reasoning with line breaks.
        return sequence(repeat(literal("\n"), 0, 2),
                        several(sequence(open, literal("\n"), one, literal("\n"), close), "\n"));
    }
  }

  Pattern call(const Tool& tool) {
    switch (format_) {
      case ToolFormat::qwen_xml:
        return xml_call(tool);
      case ToolFormat::lfm:
        return python_call(tool);
      case ToolFormat::mistral_args:
        return sequence(literal(bare_name(tool)), literal(markers_.arguments), arguments(tool));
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
    for (const ToolParameter& parameter : tool.parameters) {
      Pattern element = sequence(literal("<parameter=" + parameter.name + ">\n"),
                                 xml_value(parameter), literal("\n</parameter>\n"));
      pattern.parts.push_back(repeat(std::move(element), parameter.required ? 1 : 0, 1));
    }
    return sequence(std::move(pattern), literal("</function>"));
  }

  Pattern xml_value(const ToolParameter& parameter) {
    if (std::ranges::count(parameter.types, "string") == 0) {
      return value(parameter.schema, "{}");
    }
    Pattern texts = choice();
    for (const std::string& text : parameter.texts) {
      texts.parts.push_back(literal(text));
    }
    return parameter.texts.empty() ? xml_text_ : texts;
  }

  /// Any text that does not hold `tag`, whose first letter occurs in it once.
  static Pattern text_without(std::string_view tag) {
    // After a prefix of the tag comes a letter that leaves it, or the tag's first letter anew.
    Pattern begun = choice();
    Pattern left = choice();
    for (std::size_t length = 1; length < tag.size(); ++length) {
      const auto first = static_cast<char32_t>(tag[0]);
      const auto next = static_cast<char32_t>(tag[length]);
      begun.parts.push_back(literal(tag.substr(0, length)));
      left.parts.push_back(
          sequence(begun.parts.back(),
                   letter_of(LetterSet(std::u32string{first, first, next, next}).complement())));
    }
    const Pattern other =
        letter_of(LetterSet(std::u32string(2, static_cast<char32_t>(tag[0]))).complement());
    const Pattern restarts = repeat(begun, 0, unbounded);
    return sequence(repeat(choice(other, sequence(restarts, left)), 0, unbounded), restarts);
  }

  Pattern python_call(const Tool& tool) {
    // From the last parameter back: the rest with a comma before each, and with none before the
    // first.
    Pattern rest = sequence();
    Pattern first = sequence();
    for (const auto& parameter : std::views::reverse(tool.parameters)) {
      const std::string key =
          tools::is_name(parameter.name) ? parameter.name : tools::quote(parameter.name);
      const Pattern entry =
          builder_.share(sequence(literal(key + "="), value(parameter.schema, "{}")));
      first = builder_.share(choice(sequence(entry, rest), parameter.required ? choice() : first));
      rest = builder_.share(
          choice(sequence(literal(", "), entry, rest), parameter.required ? choice() : rest));
    }
    return sequence(literal(bare_name(tool) + "("), first, literal(")"));
  }

  Pattern arguments(const Tool& tool) { return value(tool.schema, R"({"type": "object"})"); }

  Pattern value(const std::string& schema, std::string_view fallback) {
    try {
      return builder_.include(Grammar::from_json_schema(schema).automaton());
    } catch (const Error&) {
      return builder_.include(Grammar::from_json_schema(fallback).automaton());
    }
  }

  ToolFormat format_;
  ToolMarkers markers_;
  Builder builder_{"the list of tools"};
  Pattern xml_text_ = builder_.share(text_without("</parameter>"));
};

}  // namespace

Grammar tool_call_grammar(ToolFormat format, std::span<const Tool> tools, bool parallel) {
  return CallGrammar(format).build(tools, parallel);
}

}  // namespace kamerton
