#pragma once

#include <filesystem>
#include <optional>

#include "cli/serve/options.h"
#include "server/call.h"
#include "service/loaded_model.h"

namespace kamerton::cli {

/// The language model of `serve`.
class LanguageModel {
 public:
  /// Opens the file, and checks it against the options, which must outlive this.
  LanguageModel(const std::filesystem::path& path, ServeOptions& options);

  /// Places, loads and warms the model.
  const server::ServedModel& load();
  /// Answers requests until its service has been drained.
  void run();

 private:
  const ServeOptions& options_;
  OpenedModel opened_;  ///< Until it is loaded.
  std::optional<LoadedModel> loaded_;
  std::optional<server::ServedModel> served_;
};

}  // namespace kamerton::cli
