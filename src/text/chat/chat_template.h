#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "text/chat/conversation.h"
#include "text/marked_text.h"

namespace kamerton {

class Metadata;
class Tokenizer;

/// Turns conversations into a model's prompts. Immutable and cheap to copy, so any number of
/// threads may share one.
class ChatTemplate {
 public:
  /// `name` says in messages where the Jinja `source` came from. Throws ArgumentError, with a line
  /// number, if it does not parse.
  ChatTemplate(std::string_view source, std::string name, const Tokenizer& tokenizer);

  /// The model's own template, or nothing if it has none. Throws as the constructor does.
  static std::optional<ChatTemplate> from_model(const Metadata& metadata,
                                                const Tokenizer& tokenizer);

  /// The prompt, with all that came from `conversation` marked as the user's. Encode it with
  /// Framing::prompt. It has the conversation's placeholder as markup, once for each attachment and
  /// in their order. Throws ArgumentError if the conversation holds bad JSON or the template
  /// rejects it.
  [[nodiscard]] MarkedText render(const Conversation& conversation) const;

  [[nodiscard]] const std::string& source() const;
  /// The source of the template that renders a conversation with tools, or nothing if it would
  /// leave the tools out of the prompt.
  [[nodiscard]] std::optional<std::string_view> tool_source() const;

 private:
  class Renderer;

  std::shared_ptr<const Renderer> renderer_;
  std::shared_ptr<const Renderer> tool_renderer_;  ///< Null unless tools have their own template.
};

}  // namespace kamerton
