#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cli/run/options.h"
#include "service/loaded_model.h"

namespace kamerton::cli {

/// One conversation with a model, whose replies are printed as they arrive. A call that throws
/// leaves the conversation as it was.
class Session {
 public:
  Session(const RunOptions& options, LoadedModel& model);

  /// Continues the prompt as it stands, with no chat template.
  void continue_text();

  /// Adds a message and its reply.
  void answer(std::string message, std::vector<Attachment> attachments);

  /// Throws ArgumentError unless the model takes such attachments.
  void require_input(MediaKind kind) const;

  /// Replaces the last reply. Throws ArgumentError if there is none.
  void regenerate();

  /// Forgets all but the system message.
  void clear();

 private:
  void reply_to(Conversation conversation);
  /// Prints the reply, after `lead`, and returns it.
  ChatMessage generate(const Prompt& prompt, std::string_view lead = {});
  /// Adds to the file of -o, which has llama-cli's form.
  void record(const std::string& message, const ChatMessage& reply);
  void wait_for(RequestId id);

  const RunOptions& options_;
  Engine& engine_;
  Service& service_;
  const Tokenizer& tokenizer_;
  Conversation conversation_;
  std::string transcript_;
};

}  // namespace kamerton::cli
