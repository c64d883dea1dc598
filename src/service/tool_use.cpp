#include "service/tool_use.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "formats/diagnosis.h"
#include "text/grammar/automaton.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tools/harmony_grammar.h"
#include "text/tools/tool_grammar.h"

namespace kamerton {
namespace {

Grammar calls_or_content(const Grammar& calls, const Grammar& content) {
  grammar::Builder builder("the grammar with its tools");
  const grammar::Pattern either =
      grammar::choice(builder.include(calls.automaton()), builder.include(content.automaton()));
  return {std::move(builder).finish(either), calls.markers()};
}

const Tool& require_tool(std::span<const Tool> tools, std::string_view name) {
  const Tool* tool = find_tool(tools, name);
  if (tool == nullptr) {
    throw ArgumentError("tool_choice names {}, which is not among the tools; add it", quote(name));
  }
  return *tool;
}

/// Returns whether any tool was left out.
bool keep_allowed(std::vector<Tool>& tools, const std::vector<std::string>& allowed) {
  for (const std::string& name : allowed) {
    require_tool(tools, name);
  }
  const auto is_barred = [&](const Tool& tool) {
    return std::ranges::count(allowed, tool.name) == 0;
  };
  return std::erase_if(tools, is_barred) > 0;
}

}  // namespace

std::optional<ToolCallParser> prepare_tools(const PromptEncoder& encoder,
                                            const Tokenizer& tokenizer, const Prompt& prompt,
                                            ReplyOptions& options) {
  const ToolChoice& choice = options.tool_choice;
  const bool required = choice.mode == ToolChoice::Mode::required;
  const auto* conversation = std::get_if<Conversation>(&prompt);
  std::vector<Tool> tools =
      conversation != nullptr ? read_tools(conversation->tools) : std::vector<Tool>();
  const bool narrowed = choice.allowed && keep_allowed(tools, *choice.allowed);
  if (required && tools.empty()) {
    throw ArgumentError("tool_choice requires a call, but the request offers no tools; add one");
  }
  if (tools.empty() && !narrowed) {
    return std::nullopt;
  }
  const ToolFormat format = encoder.tool_format();
  if (choice.mode == ToolChoice::Mode::none || tools.empty()) {
    // The tools stay in the prompt, for the cache's sake, and would tempt the model.
    if (const std::optional<Token> marker = tokenizer.find(tool_markers(format).open)) {
      options.sampling.biases.push_back({*marker, -std::numeric_limits<float>::infinity()});
    } else if (format == ToolFormat::harmony && !options.grammar && !options.ignore_end &&
               conversation->end == PromptEnd::new_reply) {
      options.grammar = any_final_message();  // No one token starts its calls.
    }
    return std::nullopt;
  }
  if (required && !choice.name.empty()) {
    options.grammar = tool_call_grammar(format, {&require_tool(tools, choice.name), 1}, false);
  } else if (required) {
    options.grammar = tool_call_grammar(format, tools, choice.parallel);
  } else if (options.grammar) {
    options.grammar =
        calls_or_content(tool_call_grammar(format, tools, choice.parallel), *options.grammar);
  } else if (narrowed || choice.strict) {
    options.grammar = optional_call_grammar(format, tools, choice.parallel);
  }
  return ToolCallParser(format, std::move(tools));
}

}  // namespace kamerton
