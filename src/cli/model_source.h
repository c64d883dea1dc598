#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cli/flags.h"
#include "hub/pull.h"

namespace kamerton {
class Metadata;
struct Model;
}  // namespace kamerton

namespace kamerton::cli {

/// Where to put the paths of the files that go with a model. Null is for one that is not wanted.
struct Companions {
  std::filesystem::path* draft_head = nullptr;  ///< A file of its repository with its MTP head.
  std::filesystem::path* projector = nullptr;   ///< That of its repository or checkpoint.
  bool searches_folder = false;                 ///< For the projector of a model's file.
};

/// The models that a command's flags name.
class ModelSource {
 public:
  /// With `lists`, a flag may name several models, between commas or by being repeated.
  void add_flags(Flags& flags, bool lists = false);
  void add_path(const std::string& path) { paths_.push_back(path); }

  /// Downloads what is not cached, and converts a checkpoint's folder. Throws ArgumentError if the
  /// flags name no model.
  [[nodiscard]] std::vector<std::filesystem::path> resolve_all(
      const Companions& companions = {}) const;
  [[nodiscard]] std::filesystem::path resolve(const Companions& companions = {}) const;
  [[nodiscard]] bool empty() const { return paths_.empty() && repositories_.empty(); }
  /// The first value of -hf, or nothing.
  [[nodiscard]] std::string repository() const {
    return repositories_.empty() ? "" : repositories_.front();
  }
  /// The file or the repository as it was typed, of a source that is not empty.
  [[nodiscard]] const std::string& name() const {
    return paths_.empty() ? repositories_.front() : paths_.front();
  }
  /// Downloads a further repository, with the same token and cache.
  [[nodiscard]] std::filesystem::path pull_other(const std::string& repository,
                                                 hub::Role role = hub::Role::model) const;

 private:
  std::vector<std::string> paths_;
  std::vector<std::string> repositories_;
  hub::PullOptions pull_;
};

/// Adds the flags that qualify a download.
void add_pull_flags(Flags& flags, hub::PullOptions& options);

void add_models_dir_flag(Flags& flags, std::vector<std::filesystem::path>& folders);

/// Throws ArgumentError, naming the right command, for another kind of model.
void require_speech_model(const std::filesystem::path& path);

/// "qwen2 1.5B Q4_K_M".
std::string describe_model(const Model& model, const Metadata& metadata);

}  // namespace kamerton::cli
