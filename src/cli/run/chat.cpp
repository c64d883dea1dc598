#include "cli/run/chat.h"

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/console.h"
#include "cli/run/terminal.h"
#include "cli/text_input.h"

namespace kamerton::cli {
namespace {

std::string_view without_blanks(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\n"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t\n") + 1);
}

/// The path that a user means. A terminal quotes the name of a file that is dropped on it, and no
/// shell is there to expand `~`.
std::string typed_path(std::string_view typed) {
  if (typed.size() > 2 && (typed.front() == '\'' || typed.front() == '"') &&
      typed.back() == typed.front()) {
    typed = typed.substr(1, typed.size() - 2);
  }
  if (typed.starts_with("~/")) {
    return fmt::format("{}{}", environment_variable("HOME"), typed.substr(1));
  }
  return typed == "-" ? "./-" : std::string(typed);
}

class TerminalChat {
 public:
  TerminalChat(Session& session, bool single_turn, std::vector<Attachment> attachments)
      : session_(session), single_turn_(single_turn), attachments_(std::move(attachments)) {}

  void run(const std::string& prompt) {
    write_status("Ctrl-C stops a reply, /help lists the commands, and /exit or Ctrl-D leaves.\n");
    LineEditor editor;
    send(prompt);
    while (!done_) {
      const std::optional<std::string> typed = editor.read_message();
      if (!typed) {
        write_status("\n");
        return;
      }
      try {
        take(*typed);
      } catch (const ArgumentError& error) {
        log::error("{}", error.what());
      } catch (const FileError& error) {
        log::error("{}", error.what());
      }
    }
  }

 private:
  struct Command {
    std::string_view name;
    std::string_view argument;  ///< Empty if it takes none.
    std::string_view help;      ///< Empty for another name of a command.
    void (TerminalChat::*run)(std::string_view argument);
  };

  static std::span<const Command> commands() {
    static constexpr std::array table{
        Command{"/read", "FILE", "Put a text file before the next message", &TerminalChat::read},
        Command{"/image", "FILE", "Put an image before it",
                &TerminalChat::attach<MediaKind::image>},
        Command{"/audio", "FILE", "Put a recording before it",
                &TerminalChat::attach<MediaKind::audio>},
        Command{"/regen", "", "Replace the last reply", &TerminalChat::regenerate},
        Command{"/clear", "", "Start afresh", &TerminalChat::clear},
        Command{"/help", "", "List these", &TerminalChat::help},
        Command{"/exit", "", "Leave, as Ctrl-D does", &TerminalChat::leave},
        Command{"/quit", "", "", &TerminalChat::leave},
    };
    return table;
  }

  /// A line that starts with any other word is a message, since some models take switches such as
  /// /no_think.
  void take(const std::string& typed) {
    const std::string_view name = std::string_view(typed).substr(0, typed.find_first_of(" \t\n"));
    const std::string_view argument = without_blanks(std::string_view(typed).substr(name.size()));
    if (name == "/glob" || name == "/video") {
      throw ArgumentError("{} is not supported; /read FILE adds a text file", name);
    }
    const auto command = std::ranges::find(commands(), name, &Command::name);
    if (command == commands().end()) {
      send(typed);
    } else if (argument.empty() != command->argument.empty() ||
               argument.find('\n') != std::string_view::npos) {
      throw ArgumentError("type {}{}{} on a line of its own", name,
                          command->argument.empty() ? "" : " ", command->argument);
    } else {
      (this->*command->run)(argument);
    }
  }

  void send(const std::string& message) {
    if (message.empty()) {
      return;
    }
    // Files that made a message too long would fail every later one too, so they go in any case.
    const std::string files = std::exchange(files_, {});
    const char* remedy =
        attachments_.empty() ? "/clear starts afresh" : "what was attached is dropped";
    try {
      const InterruptWatch watch;
      session_.answer(files + message, std::exchange(attachments_, {}));
    } catch (const ArgumentError& error) {
      log::error("{}; {}", error.what(),
                 files.empty() ? remedy : "the files from /read are dropped");
    }
    done_ = single_turn_;
  }

  void read(std::string_view argument) {
    const std::string path = typed_path(argument);
    const std::string text = read_prompt(path);
    files_ += fmt::format("--- File: {} ---\n{}\n\n", path, text);
    confirm(path, text);
  }

  template <MediaKind kind>
  void attach(std::string_view argument) {
    session_.require_input(kind);
    const Attachment& added =
        attachments_.emplace_back(MediaFile{kind, typed_path(argument)}.read());
    confirm(added.name, *added.file);
  }

  static void confirm(std::string_view path, std::string_view contents) {
    write_status(
        fmt::format("{} ({}) goes with your next message.\n", path, format_bytes(contents.size())));
  }

  void regenerate(std::string_view /*argument*/) {
    const InterruptWatch watch;
    session_.regenerate();
  }

  void clear(std::string_view /*argument*/) {
    session_.clear();
    files_.clear();
    attachments_.clear();
  }

  void help(std::string_view /*argument*/) {
    const auto show = [](std::string_view keys, std::string_view text) {
      write_status(fmt::format("  {:<12}{}\n", keys, text));
    };
    for (const Command& command : commands()) {
      if (!command.help.empty()) {
        show(fmt::format("{} {}", command.name, command.argument), command.help);
      }
    }
    show("Ctrl-C", "Stop a reply, or clear what is typed; with nothing typed, leave");
    show("\\", "At the end of a line, continue the message");
  }

  void leave(std::string_view /*argument*/) { done_ = true; }

  Session& session_;
  bool single_turn_;
  bool done_ = false;
  std::string files_;                    ///< What /read has gathered for the next message.
  std::vector<Attachment> attachments_;  ///< And /image and /audio.
};

}  // namespace

void chat_on_terminal(Session& session, const RunOptions& options,
                      std::vector<Attachment> attachments) {
  TerminalChat(session, options.single_turn, std::move(attachments)).run(options.prompt);
}

}  // namespace kamerton::cli
