#include "cli/run/terminal.h"

#include <histedit.h>
#include <langinfo.h>
#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <clocale>
#include <cstdio>
#include <new>
#include <string_view>

namespace kamerton::cli {
namespace {

constexpr int history_length = 1000;

// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): a signal handler sets it.
std::atomic<bool> interrupt_seen = false;

const char* first_prompt(EditLine* /*editor*/) {
  return "> ";
}

const char* next_prompt(EditLine* /*editor*/) {
  return "  ";
}

/// libedit drops letters that the locale lacks, and containers often set none.
void use_utf8_locale() {
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread of ours reads the locale.
  std::setlocale(LC_CTYPE, "");
  if (std::string_view(nl_langinfo(CODESET)) != "UTF-8") {
    std::setlocale(LC_CTYPE, "C.UTF-8");
  }
  // NOLINTEND(concurrency-mt-unsafe)
}

bool input_is_waiting() {
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  return poll(&input, 1, 0) > 0;
}

}  // namespace

LineEditor::LineEditor() : history_(history_init(), history_end), editor_(nullptr, el_end) {
  use_utf8_locale();
  // Editing is drawn on stderr, so that stdout holds the replies alone.
  editor_.reset(el_init("kamerton", stdin, stderr, stderr));
  if (!history_ || !editor_) {
    throw std::bad_alloc();
  }
  HistEvent event{};
  history(history_.get(), &event, H_SETSIZE, history_length);
  el_set(editor_.get(), EL_HIST, history, history_.get());
  el_set(editor_.get(), EL_EDITOR, "emacs");
  el_set(editor_.get(), EL_SIGNAL, 1);
  el_set(editor_.get(), EL_BIND, "^I", "ed-insert", nullptr);
  el_source(editor_.get(), nullptr);
}

std::optional<std::string> LineEditor::read_message() {
  std::string message;
  for (bool continued = false;; continued = true) {
    const std::optional<std::string> line = read_line(continued);
    if (!line) {
      return continued ? std::optional(message) : std::nullopt;
    }
    message += *line;
    const bool pasted = input_is_waiting();
    if (!pasted && !line->ends_with('\\')) {
      break;
    }
    message.resize(message.size() - (pasted ? 0 : 1));
    message += '\n';
  }
  if (HistEvent event{}; !message.empty()) {
    history(history_.get(), &event, H_ENTER, message.c_str());
  }
  return message;
}

std::optional<std::string> LineEditor::read_line(bool continued) {
  el_set(editor_.get(), EL_PROMPT, continued ? next_prompt : first_prompt);
  int length = 0;
  const char* typed = el_gets(editor_.get(), &length);
  if (typed == nullptr || length <= 0) {
    return std::nullopt;
  }
  std::string line = typed;
  if (line.ends_with('\n')) {
    line.pop_back();
  }
  return line;
}

InterruptWatch::InterruptWatch() {
  interrupt_seen = false;
  struct sigaction action {};
  action.sa_handler = [](int) { interrupt_seen = true; };
  // A second Ctrl-C ends the program, even in the middle of a long step.
  action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
  sigaction(SIGINT, &action, &previous_);
}

InterruptWatch::~InterruptWatch() {
  sigaction(SIGINT, &previous_, nullptr);
}

bool InterruptWatch::interrupted() {
  return interrupt_seen;
}

}  // namespace kamerton::cli
