#include "service/tool_use.h"

#include <limits>
#include <utility>

#include "formats/diagnosis.h"
#include "text/grammar/automaton.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tools/tool_grammar.h"

namespace kamerton {
namespace {

Grammar calls_or_content(const Grammar& calls, const Grammar& content) {
  grammar::Builder builder("the grammar with its tools");
  const grammar::Pattern either =
      grammar::choice(builder.include(calls.automaton()), builder.include(content.automaton()));
  return {std::move(builder).finish(either), calls.markers()};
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
  if (required && tools.empty()) {
    throw ArgumentError("tool_choice requires a call, but the request offers no tools; add one");
  }
  if (tools.empty()) {
    return std::nullopt;
  }
  const ToolFormat format = encoder.tool_format();
  if (choice.mode == ToolChoice::Mode::none) {
    // The tools stay in the prompt, for the cache's sake, and would tempt the model.
    if (const std::optional<Token> marker = tokenizer.find(tool_markers(format).open)) {
      options.sampling.biases.push_back({*marker, -std::numeric_limits<float>::infinity()});
    }
    return std::nullopt;
  }
  if (required && !choice.name.empty()) {
    const Tool* named = find_tool(tools, choice.name);
    if (named == nullptr) {
      throw ArgumentError("tool_choice names {}, which is not among the tools; add it",
                          quote(choice.name));
    }
    options.grammar = tool_call_grammar(format, {named, 1}, false);
  } else if (required) {
    options.grammar = tool_call_grammar(format, tools, choice.parallel);
  } else if (options.grammar) {
    options.grammar =
        calls_or_content(tool_call_grammar(format, tools, choice.parallel), *options.grammar);
  }
  return ToolCallParser(format, std::move(tools));
}

}  // namespace kamerton
