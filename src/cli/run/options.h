#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cli/flags.h"
#include "cli/load_flags.h"
#include "cli/model_source.h"
#include "service/request.h"

namespace kamerton::cli {

/// The flags of `run`.
struct RunOptions {
  ModelSource source;
  LoadSettings load;
  std::optional<int> context;  ///< 0: the model's.

  std::string prompt;
  std::vector<std::string> prompt_files;
  std::optional<std::string> system;
  std::string system_file;
  bool escapes = true;
  std::optional<bool> conversation;  ///< Unset: if there is a chat template.
  bool single_turn = false;
  bool display_prompt = true;

  std::string template_file;
  std::string template_arguments;

  /// All but the sampling settings, whose defaults depend on the model.
  ReplyOptions reply;
  std::vector<std::function<void(SamplingOptions&)>> sampling_changes;

  void add_flags(Flags& flags);
};

}  // namespace kamerton::cli
