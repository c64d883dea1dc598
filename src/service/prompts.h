#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "service/request.h"
#include "text/chat/chat_template.h"
#include "text/tools/tool_set.h"

namespace kamerton {

class Tokenizer;

/// Turns prompts into tokens. Immutable, so any number of threads may share one.
class PromptEncoder {
 public:
  /// Keeps a reference to `tokenizer`. With no template, conversations are written in ChatML.
  PromptEncoder(const Tokenizer& tokenizer, std::optional<ChatTemplate> chat_template);

  /// How prompts ask the model to write its calls.
  [[nodiscard]] ToolFormat tool_format() const;
  /// The texts that end a reply to `prompt`, where the model has no token that ends its turn.
  [[nodiscard]] std::vector<std::string> turn_ends(const Prompt& prompt) const;
  /// Throws ArgumentError.
  [[nodiscard]] MarkedText render(const Conversation& conversation) const;
  /// An Infill's other files are left out as far as needed to stay within `room` tokens. Throws
  /// ArgumentError, and UnsupportedError for an Infill that the model has no tokens for.
  [[nodiscard]] std::vector<Token> encode(const Prompt& prompt, int room) const;

 private:
  [[nodiscard]] std::vector<Token> encode_infill(const Infill& infill, int room) const;

  const Tokenizer& tokenizer_;
  bool lacks_template_;
  ChatTemplate chat_template_;
  mutable std::once_flag lack_logged_;
};

}  // namespace kamerton
