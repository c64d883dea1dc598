#pragma once

#include <optional>
#include <string>
#include <vector>

namespace kamerton {

/// Whether a reply to a conversation with tools calls one.
struct ToolChoice {
  enum class Mode { automatic, none, required };

  Mode mode = Mode::automatic;
  std::string name;      ///< With `required`: the one tool to call, or empty for any.
  bool parallel = true;  ///< The reply may hold more than one call.
  /// The only tools that may be called. The others stay in the prompt. Unset: all of them.
  std::optional<std::vector<std::string>> allowed;
  bool strict = false;  ///< Arguments follow their schemas even where a call is not required.
};

}  // namespace kamerton
