#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/tools/tool_set.h"

namespace kamerton {

/// Content, or more of a tool call.
struct ToolPiece {
  int call = -1;     ///< Counts the reply's calls from 0; -1 for content.
  std::string name;  ///< In a call's first piece alone.
  std::string text;  ///< The content, or more of the arguments.
};

/// Parts a reply's content from its tool calls as text arrives. However the text is split, the
/// pieces join into the same result, and a call's arguments into a JSON object unless the text ends
/// inside them. Markers and the white space around calls yield nothing.
class ToolCallParser {
 public:
  ToolCallParser(ToolFormat format, std::vector<Tool> tools);
  ToolCallParser(ToolCallParser&& other) noexcept;
  ToolCallParser& operator=(ToolCallParser&& other) noexcept;
  ~ToolCallParser();

  /// Takes the reply after its reasoning, with any control token that is among `markers` spelled
  /// out. The pieces hold whole UTF-8 code points if the text does, and are valid until the next
  /// call.
  const std::vector<ToolPiece>& push(std::string_view text);
  /// Yields what was held back because it might have begun a call.
  const std::vector<ToolPiece>& finish();

  [[nodiscard]] const ToolMarkers& markers() const;
  /// How many calls have all their arguments.
  [[nodiscard]] int complete_calls() const;

 private:
  class Implementation;

  std::unique_ptr<Implementation> implementation_;
};

/// Nine random letters and digits: the one form that every template takes.
std::string make_tool_call_id();

}  // namespace kamerton
