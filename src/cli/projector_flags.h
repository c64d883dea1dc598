#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cli/flags.h"
#include "cli/model_source.h"
#include "service/loaded_model.h"

namespace kamerton::cli {

/// llama.cpp's flags for a model's projector, for `run` and `serve`. It is the one that they name,
/// or else one that is *found*: in the model's repository or checkpoint, or in a list of models.
class ProjectorFlags {
 public:
  void add_flags(Flags& flags);

  /// Acts as --mmproj-auto or --no-mmproj, unless the flags say which projector to use.
  void set_needed(bool needed);
  void set_found(std::filesystem::path path) { found_ = std::move(path); }
  /// Asks `companions` to find a projector, if one is wanted. This must outlive their use.
  void ask(Companions& companions);

  /// Empty if there is none.
  [[nodiscard]] std::filesystem::path file() const;
  /// Sets the projector's part of `load`. One that was found, and that the model cannot use, is
  /// left out with a warning: the model is still good for text.
  void apply(const OpenedModel& model, LoadOptions& load) const;

 private:
  std::string named_;
  std::filesystem::path found_;
  std::optional<bool> automatic_;
  bool offloads_ = true;
  std::vector<std::string> devices_;
  ProjectorOptions options_;
};

}  // namespace kamerton::cli
