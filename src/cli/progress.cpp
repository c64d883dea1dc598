#include "cli/progress.h"

#include <unistd.h>

#include <chrono>
#include <string>

#include "base/log.h"
#include "base/units.h"
#include "cli/console.h"

namespace kamerton::cli {
namespace {

using namespace std::chrono_literals;

class ProgressLine {
 public:
  void operator()(const hub::Progress& progress) {
    const Clock::time_point now = Clock::now();
    if (progress.task != task_) {
      task_ = progress.task;
      start_ = now;
      start_bytes_ = progress.done_bytes;
      next_update_ = terminal_ ? now : now + 1s;
    }
    const bool done = progress.done_bytes == progress.total_bytes;
    if (!log::enabled(log::Level::info) || (!done && now < next_update_)) {
      return;
    }
    next_update_ = now + (terminal_ ? 100ms : 5000ms);

    std::string line = fmt::format("{}: {} of {}", task_, format_bytes(progress.done_bytes),
                                   format_bytes(progress.total_bytes));
    if (progress.done_bytes > start_bytes_ && now > start_) {
      const double rate = static_cast<double>(progress.done_bytes - start_bytes_) /
                          std::chrono::duration<double>(now - start_).count();
      line += fmt::format(", {}/s", format_bytes(static_cast<std::uint64_t>(rate)));
    }
    terminal_ && !done ? show_passing_status(line) : write_status(line + '\n');
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool terminal_ = isatty(STDERR_FILENO) != 0;
  std::string task_;
  std::uint64_t start_bytes_ = 0;
  Clock::time_point start_;
  Clock::time_point next_update_;
};

}  // namespace

hub::ProgressCallback show_progress() {
  return ProgressLine();
}

}  // namespace kamerton::cli
