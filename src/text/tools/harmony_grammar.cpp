#include "text/tools/harmony_grammar.h"

#include <utility>

#include "text/grammar/automaton.h"
#include "text/grammar/text_rules.h"

namespace kamerton {
namespace {

constexpr std::string_view final_header = "<|channel|>final<|message|>";

Grammar with_prefix(grammar::Pattern prefix, const Grammar& rest) {
  grammar::Builder builder("the grammar with its headers");
  const grammar::Pattern whole = sequence(std::move(prefix), builder.include(rest.automaton()));
  return {std::move(builder).finish(whole), harmony_markers()};
}

}  // namespace

Grammar in_final_message(const Grammar& content) {
  return with_prefix(grammar::literal(final_header), content);
}

Grammar any_final_message() {
  grammar::Builder builder("a final message");
  const grammar::Pattern text = grammar::text_without({&harmony::message, 1}, builder);
  return in_final_message({std::move(builder).finish(text), {}});
}

Grammar after_analysis(const Grammar& message, HarmonyReader::Part part) {
  using grammar::literal;
  return with_prefix(
      part == HarmonyReader::Part::reasoning
          ? literal(harmony::reply_start)
          : maybe(sequence(literal(harmony::analysis_header), literal(harmony::reply_start))),
      message);
}

std::vector<std::string_view> harmony_markers() {
  return {harmony::start, harmony::channel, harmony::constrain, harmony::message};
}

}  // namespace kamerton
