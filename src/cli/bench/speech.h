#pragma once

#include <filesystem>
#include <vector>

#include "cli/bench/sweep.h"
#include "cli/bench/table.h"
#include "speech/transcriber.h"

namespace kamerton::cli {

/// Times a Whisper model's encoder on one window, and its decoder. A count of 0 skips a test, and
/// an empty list stands for the default.
struct SpeechBench {
  std::vector<int> prompts;
  std::vector<int> steps;
  std::vector<int> sequences;
  int repetitions = 5;
  int delay_seconds = 0;
  bool warm_up = true;
  bool progress = false;

  void run(const std::filesystem::path& path, const SweepPoint& point, DeviceRegistry& registry,
           Report& report) const;
};

}  // namespace kamerton::cli
