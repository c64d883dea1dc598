#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>

/// Building Conversation::template_arguments.
namespace kamerton {

/// The values of `reasoning_effort` that APIs and templates use, from the least to the most.
inline constexpr auto effort_levels =
    std::to_array<std::string_view>({"none", "minimal", "low", "medium", "high", "xhigh", "max"});

/// The one of `accepted` that is nearest to `level`, or the higher of two. Only "none" can become
/// "none". Gives back a level that is unknown, or that nothing can stand for.
std::string_view nearest_effort(std::string_view level, std::span<const std::string_view> accepted);

/// What flags or a request say about reasoning. What is unset is left to the template.
struct ReasoningSettings {
  std::optional<bool> enabled;
  std::string effort;  ///< Empty, or one of `effort_levels`.
  std::optional<int> budget;

  /// Also takes "default" and "auto". Throws ArgumentError, with what the level must be.
  void set_effort(std::string_view level);
  /// As a JSON object of the variables that templates read.
  [[nodiscard]] std::string template_arguments() const;
};

/// Joins JSON objects, of which a later one overrides an earlier. An empty text stands for an empty
/// object, in the result too. Throws ArgumentError.
std::string merge_template_arguments(std::initializer_list<std::string_view> objects);

}  // namespace kamerton
