#pragma once

#include <optional>
#include <vector>

#include "service/request.h"
#include "text/chat/chat_template.h"

namespace kamerton {

class Tokenizer;

/// Turns prompts into tokens. Immutable, so any number of threads may share one.
class PromptEncoder {
 public:
  /// Keeps a reference to `tokenizer`.
  PromptEncoder(const Tokenizer& tokenizer, std::optional<ChatTemplate> chat_template);

  [[nodiscard]] const std::optional<ChatTemplate>& chat_template() const { return chat_template_; }
  /// Throws ArgumentError.
  [[nodiscard]] MarkedText render(const Conversation& conversation) const;
  /// An Infill's other files are left out as far as needed to stay within `room` tokens. Throws
  /// ArgumentError, and UnsupportedError for an Infill that the model has no tokens for.
  [[nodiscard]] std::vector<Token> encode(const Prompt& prompt, int room) const;

 private:
  [[nodiscard]] std::vector<Token> encode_infill(const Infill& infill, int room) const;

  const Tokenizer& tokenizer_;
  std::optional<ChatTemplate> chat_template_;
};

}  // namespace kamerton
