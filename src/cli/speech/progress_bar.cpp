#include "cli/speech/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <string>

#include "base/log.h"
#include "speech/output/text.h"

namespace kamerton::cli {
namespace {

std::string whole_seconds(std::int64_t milliseconds) {
  const std::string time = speech::format_time(milliseconds);
  return time.substr(0, time.find('.'));
}

}  // namespace

ProgressBar::ProgressBar(bool always)
    : terminal_(isatty(STDERR_FILENO) != 0),
      enabled_(always || (terminal_ && log::enabled(log::Level::info))) {}

void ProgressBar::show(std::int64_t done_ms, std::optional<std::int64_t> total_ms) const {
  constexpr int width = 30;
  if (!enabled_) {
    return;
  }
  std::string line = whole_seconds(done_ms);
  if (total_ms > 0) {
    const std::int64_t percent = std::clamp<std::int64_t>(100 * done_ms / *total_ms, 0, 100);
    const std::string bar = fmt::format("[{:<{}}]", std::string(percent * width / 100, '#'), width);
    line = fmt::format("{} {:3}%  {} of {}", terminal_ ? bar : "progress =", percent, line,
                       whole_seconds(*total_ms));
  }
  terminal_ ? show_passing_status(line) : write_status(line + '\n');
}

}  // namespace kamerton::cli
