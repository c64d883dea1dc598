#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "service/media/media_reader.h"
#include "service/request.h"
#include "text/chat/chat_template.h"
#include "text/tools/tool_set.h"

namespace kamerton {

class Tokenizer;

/// Turns prompts into tokens. Any number of threads may share one.
class PromptEncoder {
 public:
  /// Keeps a reference to `tokenizer`. With no template, conversations are written in ChatML. With
  /// no projector, they may have no attachments.
  PromptEncoder(const Tokenizer& tokenizer, std::optional<ChatTemplate> chat_template,
                const OpenedProjector* projector = nullptr);

  [[nodiscard]] bool takes(MediaKind kind) const {
    return media_ && media_->description().kind == kind;
  }
  /// How prompts ask the model to write its calls.
  [[nodiscard]] ToolFormat tool_format() const;
  /// The texts that end a reply to `prompt`, where the model has no token that ends its turn.
  [[nodiscard]] std::vector<std::string> turn_ends(const Prompt& prompt) const;
  /// Throws ArgumentError.
  [[nodiscard]] MarkedText render(const Conversation& conversation) const;
  /// An Infill's other files are left out as far as needed to leave the reply some of the
  /// `context`. Throws ArgumentError, and UnsupportedError for attachments or an Infill that the
  /// model cannot take.
  [[nodiscard]] EncodedPrompt encode(const Prompt& prompt, const ReplyOptions& reply,
                                     int context) const;

 private:
  /// Throws UnsupportedError unless the model takes them all.
  void check_kinds(std::span<const Attachment* const> attachments) const;
  [[nodiscard]] EncodedPrompt encode_media_text(const MediaText& prompt, const ReplyOptions& reply,
                                                int context) const;
  [[nodiscard]] std::vector<Token> encode_infill(const Infill& infill, int room) const;

  const Tokenizer& tokenizer_;
  bool lacks_template_;
  ChatTemplate chat_template_;
  std::optional<MediaReader> media_;
  mutable std::once_flag lack_logged_;
};

}  // namespace kamerton
