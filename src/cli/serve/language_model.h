#pragma once

#include <filesystem>
#include <optional>

#include "cli/serve/options.h"
#include "formats/gguf/reader.h"
#include "server/call.h"
#include "service/service.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::cli {

/// The language model of `serve`.
class LanguageModel {
 public:
  /// Opens the file, and checks it against the options, which must outlive this.
  LanguageModel(const std::filesystem::path& path, ServeOptions& options);

  /// Places, loads and warms the model.
  const server::ServedModel& load();

 private:
  const ServeOptions& options_;
  GgufFile file_;
  Model model_;
  DeviceRegistry registry_;
  std::optional<Engine> engine_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<Service> service_;
  std::optional<server::ServedModel> served_;
};

}  // namespace kamerton::cli
