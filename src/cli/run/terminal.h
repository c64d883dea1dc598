#pragma once

#include <csignal>
#include <memory>
#include <optional>
#include <string>

struct editline;
struct history;

namespace kamerton::cli {

/// Reads messages from the terminal, with line editing and a history that is never saved.
class LineEditor {
 public:
  LineEditor();

  /// One message: a line, lines pasted together, or lines that end in a backslash. Nothing at the
  /// end of input.
  std::optional<std::string> read_message();

 private:
  std::optional<std::string> read_line(bool continued);

  std::unique_ptr<struct history, void (*)(struct history*)> history_;
  std::unique_ptr<editline, void (*)(editline*)> editor_;
};

/// While it lives, the first Ctrl-C is recorded instead of ending the program.
class InterruptWatch {
 public:
  InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;
  ~InterruptWatch();

  [[nodiscard]] static bool interrupted();

 private:
  struct sigaction previous_ {};
};

}  // namespace kamerton::cli
