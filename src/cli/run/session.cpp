#include "cli/run/session.h"

#include <functional>
#include <utility>

#include "base/atomic_file.h"
#include "base/error.h"
#include "cli/console.h"
#include "cli/run/reply_printer.h"
#include "cli/run/terminal.h"

namespace kamerton::cli {

Session::Session(const RunOptions& options, LoadedModel& model)
    : options_(options),
      engine_(model.engine()),
      service_(model.service()),
      tokenizer_(model.tokenizer()) {
  clear();
}

void Session::continue_text() {
  if (options_.system || !options_.template_file.empty() || !options_.template_arguments.empty()) {
    throw ArgumentError(
        "a system message or template setting needs a chat, but the text is being continued as "
        "it stands; put it in the prompt");
  }
  record(options_.prompt, generate(MarkedText(options_.prompt, Origin::markup),
                                   options_.display_prompt ? options_.prompt : ""));
}

void Session::require_input(MediaKind kind) const {
  if (!service_.takes(kind)) {
    throw ArgumentError(
        "the model takes no {}; if it has a projector for that, give it to --mmproj",
        kind == MediaKind::image ? "images" : "sound");
  }
}

void Session::answer(std::string message, std::vector<Attachment> attachments) {
  Conversation next = conversation_;
  next.messages.push_back(
      {.role = Role::user, .content = std::move(message), .attachments = std::move(attachments)});
  reply_to(std::move(next));
}

void Session::regenerate() {
  Conversation next = conversation_;
  if (next.messages.empty() || next.messages.back().role != Role::assistant) {
    throw ArgumentError("there is no reply to replace; send a message first");
  }
  next.messages.pop_back();
  reply_to(std::move(next));
}

void Session::clear() {
  conversation_ = {.template_arguments = options_.template_arguments};
  if (options_.system) {
    conversation_.messages.push_back({.role = Role::system, .content = *options_.system});
  }
}

void Session::reply_to(Conversation conversation) {
  const ChatMessage reply = generate(conversation);
  record(conversation.messages.back().content, reply);
  conversation.messages.push_back(reply);
  conversation_ = std::move(conversation);
}

ChatMessage Session::generate(const Prompt& prompt, std::string_view lead) {
  for (const Token token : options_.show_tokens ? service_.encode(prompt) : std::vector<Token>()) {
    write_status(fmt::format("{:>6} -> {}\n", token, json_string(tokenizer_.piece(token))));
  }
  ReplyPrinter printer(engine_, options_.show_timings);
  const RequestId id = service_.submit({prompt, options_.reply}, std::ref(printer));
  write_output(lead);
  wait_for(id);
  return printer.message();
}

void Session::record(const std::string& message, const ChatMessage& reply) {
  if (options_.transcript_file.empty()) {
    return;
  }
  const std::string thoughts =
      reply.reasoning.empty() ? ""
                              : "[Start thinking]\n\n" + reply.reasoning + "[End thinking]\n\n";
  transcript_ += fmt::format("User:\n{}\n\nAssistant:\n{}{}{}\n", message, thoughts, reply.content,
                             reply.content.ends_with('\n') ? "" : "\n");
  write_atomically(options_.transcript_file, transcript_);
}

void Session::wait_for(RequestId id) {
  while (!service_.idle()) {
    service_.step();
    if (InterruptWatch::interrupted()) {
      service_.cancel(id);
    }
  }
}

}  // namespace kamerton::cli
