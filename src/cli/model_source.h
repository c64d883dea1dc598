#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cli/flags.h"

namespace kamerton {
class Metadata;
struct Model;
}  // namespace kamerton

namespace kamerton::cli {

/// The models that a command's flags name.
class ModelSource {
 public:
  /// With `lists`, a flag may name several models, between commas or by being repeated.
  void add_flags(Flags& flags, bool lists = false);

  /// Throws ArgumentError if the flags name no model.
  [[nodiscard]] std::vector<std::filesystem::path> resolve_all() const;
  [[nodiscard]] std::filesystem::path resolve() const { return resolve_all().front(); }

 private:
  std::vector<std::string> paths_;
};

/// "qwen2 1.5B Q4_K_M".
std::string describe_model(const Model& model, const Metadata& metadata);

}  // namespace kamerton::cli
