#pragma once

#include <string>

namespace kamerton {

/// Whether a reply to a conversation with tools calls one.
struct ToolChoice {
  enum class Mode { automatic, none, required };

  Mode mode = Mode::automatic;
  std::string name;      ///< With `required`: the one tool to call, or empty for any.
  bool parallel = true;  ///< The reply may hold more than one call.
};

}  // namespace kamerton
