#pragma once

#include <cstdint>
#include <optional>

#include "cli/console.h"

namespace kamerton::cli {

/// How much of a recording is done: a bar on stderr if that is a terminal, which goes when it is
/// destroyed.
class ProgressBar {
 public:
  /// With `always`, any other stderr gets a line for each update.
  explicit ProgressBar(bool always);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { clear_passing_status(); }

  /// `clear_passing_status` makes way for other output, until the next call.
  void show(std::int64_t done_ms, std::optional<std::int64_t> total_ms) const;

 private:
  bool terminal_;
  bool enabled_;
};

}  // namespace kamerton::cli
