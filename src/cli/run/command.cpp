#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/run/options.h"
#include "cli/run/reply_printer.h"
#include "cli/run/terminal.h"
#include "cli/text_input.h"
#include "cli/values.h"
#include "service/loaded_model.h"

namespace kamerton::cli {
namespace {

/// A model's whole context can take more memory than its weights, and few chats fill this much.
constexpr std::size_t default_context = 8192;

bool stdin_is_terminal() {
  return isatty(STDIN_FILENO) != 0;
}

/// A daemon's stdin may be closed, and `nohup` leaves one that is open only for writing.
bool stdin_is_readable() {
  const int flags = fcntl(STDIN_FILENO, F_GETFL);
  return flags >= 0 && (flags & O_ACCMODE) != O_WRONLY;
}

/// Expands escapes and reads files, so that `prompt` and `system` hold the final texts.
void gather_text(RunOptions& options) {
  if (options.escapes) {
    options.prompt = expand_escapes(options.prompt);
    std::ranges::transform(options.reply.stops, options.reply.stops.begin(), expand_escapes);
    if (options.system) {
      options.system = expand_escapes(*options.system);
    }
  }
  if (!options.system_file.empty()) {
    if (options.system) {
      throw ArgumentError("both -sys and -sysf give a system message; give one of them");
    }
    options.system = read_prompt(options.system_file);
  }
  std::vector<std::string>& files = options.prompt_files;
  if (!stdin_is_terminal() && stdin_is_readable() && std::ranges::count(files, "-") == 0) {
    files.emplace_back("-");
  }
  for (const std::string& path : files) {
    const std::string text = read_prompt(path);
    options.prompt += options.prompt.empty() || text.empty() ? text : "\n\n" + text;
  }
  if (options.prompt.empty() && (!stdin_is_terminal() || options.conversation == false)) {
    throw ArgumentError("there is no prompt; give -p TEXT or -f FILE, or pipe text in");
  }
}

int choose_context(const RunOptions& options, const Model& model) {
  if (options.context > 0) {
    warn_if_untrained(*options.context, model.trained_context, options.load);
    return *options.context;
  }
  if (options.context == 0) {
    return model.trained_context;
  }
  // The prompt is not tokenized yet, but text seldom has under two bytes to a token.
  const std::size_t prompt_tokens =
      (options.prompt.size() + options.system.value_or("").size()) / 2;
  const std::size_t reply_tokens = options.reply.max_tokens.value_or(0);
  return static_cast<int>(std::min<std::size_t>(
      prompt_tokens + std::max(reply_tokens, default_context), model.trained_context));
}

class Session {
 public:
  Session(const RunOptions& options, LoadedModel& model)
      : options_(options), engine_(model.engine()), service_(model.service()) {
    clear();
  }

  void continue_text() {
    if (options_.system || !options_.template_file.empty() ||
        !options_.template_arguments.empty()) {
      throw ArgumentError(
          "a system message or template setting needs a chat, but the text is being continued as "
          "it stands; put it in the prompt");
    }
    ReplyPrinter printer(engine_);
    const RequestId id = service_.submit(
        {MarkedText(options_.prompt, Origin::markup), options_.reply}, std::ref(printer));
    if (options_.display_prompt) {
      write_output(options_.prompt);
    }
    wait_for(id);
  }

  /// Adds a message and its reply to the conversation, or else throws and adds nothing.
  void answer(std::string message) {
    Conversation next = conversation_;
    next.messages.push_back({.role = Role::user, .content = std::move(message)});
    ReplyPrinter printer(engine_);
    wait_for(service_.submit({next, options_.reply}, std::ref(printer)));
    next.messages.push_back(printer.message());
    conversation_ = std::move(next);
  }

  void chat() {
    write_status("Ctrl-C stops a reply, /clear starts afresh, and /exit or Ctrl-D leaves.\n");
    LineEditor editor;
    std::optional<std::string> message = options_.prompt;
    for (; message && message != "/exit"; message = editor.read_message()) {
      if (message == "/clear") {
        clear();
      } else if (!message->empty()) {
        try {
          const InterruptWatch watch;
          answer(*message);
        } catch (const ArgumentError& error) {
          log::error("{}; /clear starts afresh", error.what());
        }
        if (options_.single_turn) {
          return;
        }
      }
    }
    write_status(message ? "" : "\n");
  }

 private:
  void clear() {
    conversation_ = {.template_arguments = options_.template_arguments};
    if (options_.system) {
      conversation_.messages.push_back({.role = Role::system, .content = *options_.system});
    }
  }

  void wait_for(RequestId id) {
    while (!service_.idle()) {
      service_.step();
      if (InterruptWatch::interrupted()) {
        service_.cancel(id);
      }
    }
  }

  const RunOptions& options_;
  Engine& engine_;
  Service& service_;
  Conversation conversation_;
};

void run_model(RunOptions& options) {
  OpenedModel opened(options.speculation.resolve_model(options.source), options.load.rope);
  gather_text(options);
  options.settle_sampling(opened.file.metadata());
  const LoadOptions load{.engine = options.load.engine,
                         .context = choose_context(options, opened.model),
                         .usual_reply = options.reply,
                         .load_template =
                             [&](const Metadata& metadata, const Tokenizer& tokenizer) {
                               return options.conversation != false
                                          ? options.load_template(metadata, tokenizer)
                                          : std::nullopt;
                             },
                         .service = {.speculation = options.speculation.resolve(options.source)}};
  LoadedModel model(std::move(opened), load);

  Session session(options, model);
  const bool implies_chat =
      model.chat_template() || options.system || !options.template_arguments.empty();
  if (!options.conversation.value_or(implies_chat)) {
    if (!options.conversation) {
      log::info("the model has no chat template, so it continues the text as it stands");
    }
    session.continue_text();
  } else if (stdin_is_terminal() && (!options.single_turn || options.prompt.empty())) {
    session.chat();
  } else {
    session.answer(options.prompt);
  }
}

}  // namespace

void run_command(Arguments arguments) {
  Flags flags("run", "Chats on a terminal, and otherwise answers once. Takes llama-cli's flags.");
  RunOptions options;
  options.add_flags(flags);
  if (!flags.parse(arguments)) {
    return;
  }
  if (options.load.list_devices) {
    devices_command({});
  } else {
    run_model(options);
  }
}

}  // namespace kamerton::cli
