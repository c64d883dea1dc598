#include "text/chat/template_arguments.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/error.h"
#include "text/chat/template_values.h"
#include "text/jinja/printing.h"

namespace kamerton {
namespace {

using jinja::Value;

std::ptrdiff_t rank_of(std::string_view level) {
  return std::ranges::find(effort_levels, level) - effort_levels.begin();
}

std::string as_json(jinja::Dict variables) {
  return variables.entries().empty()
             ? ""
             : std::string(jinja::to_json(Value(std::move(variables)), {}).bytes());
}

}  // namespace

std::string_view nearest_effort(std::string_view level,
                                std::span<const std::string_view> accepted) {
  const std::ptrdiff_t wanted = rank_of(level);
  if (wanted == std::ssize(effort_levels)) {
    return level;
  }
  const auto distance = [&](std::string_view other) {
    return std::pair(std::abs(rank_of(other) - wanted), -rank_of(other));
  };
  std::optional<std::string_view> nearest;
  for (const std::string_view other : accepted) {
    if ((other != "none" || level == "none") &&
        (!nearest || distance(other) < distance(*nearest))) {
      nearest = other;
    }
  }
  return nearest.value_or(level);
}

void ReasoningSettings::set_effort(std::string_view level) {
  const bool is_default = level == "default" || level == "auto";
  if (!is_default && rank_of(level) == std::ssize(effort_levels)) {
    throw ArgumentError("must be one of: default, {}", fmt::join(effort_levels, ", "));
  }
  effort = is_default ? "" : level;
}

std::string ReasoningSettings::template_arguments() const {
  jinja::Dict variables;
  if (enabled || effort == "none") {
    variables.set("enable_thinking", Value::boolean(enabled.value_or(false) && effort != "none"));
  }
  if (!effort.empty()) {
    variables.set("reasoning_effort", Value::string(effort));
  }
  if (budget) {
    variables.set("thinking_budget", Value::integer(*budget));
  }
  return as_json(std::move(variables));
}

std::string merge_template_arguments(std::initializer_list<std::string_view> objects) {
  jinja::Dict variables;
  for (const std::string_view json : objects) {
    const Value object = arguments_value(json);
    for (const auto& [name, value] : object.as_dict().entries()) {
      variables.set(name, value);
    }
  }
  return as_json(std::move(variables));
}

}  // namespace kamerton
