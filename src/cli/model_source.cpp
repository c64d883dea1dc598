#include "cli/model_source.h"

#include <algorithm>

#include "base/error.h"
#include "cli/progress.h"
#include "cli/values.h"
#include "formats/diagnosis.h"
#include "formats/gguf/reader.h"
#include "hub/checkpoint_folder.h"
#include "hub/local_models.h"
#include "hub/model_summary.h"
#include "models/model.h"
#include "speech/transcriber.h"

namespace kamerton::cli {
namespace {

/// Empty for a null target.
std::function<void(const std::filesystem::path&)> store_in(std::filesystem::path* target) {
  if (target == nullptr) {
    return {};
  }
  return [target](const std::filesystem::path& path) { *target = path; };
}

}  // namespace

void ModelSource::add_flags(Flags& flags, bool lists) {
  const auto append_to = [lists](std::vector<std::string>& names) {
    return [lists, &names](const std::string& value) {
      for (std::string& name : split(value, lists ? "," : "")) {
        if (lists || std::ranges::count(names, name) == 0) {
          names.push_back(std::move(name));
        }
      }
    };
  };
  flags.section("Model");
  flags.add({"-m,--model", "FILE", "A model's file, or a checkpoint's folder"}, append_to(paths_));
  flags.add({"-hf,-hfr,--hf-repo", "OWNER/NAME[:TYPE]", "A Hugging Face model, downloaded once"},
            append_to(repositories_));
  add_pull_flags(flags, pull_);
}

std::vector<std::filesystem::path> ModelSource::resolve_all(const Companions& companions) const {
  if (empty()) {
    throw ArgumentError("no model was named; give -m FILE or -hf OWNER/NAME");
  }
  if (repositories_.empty() && !pull_.file.empty()) {
    throw ArgumentError("-hff names a file in a repository; name that with -hf");
  }
  std::vector<std::filesystem::path> paths;
  paths.reserve(paths_.size() + repositories_.size());
  for (const std::string& path : paths_) {
    paths.push_back(hub::as_model_file(path, pull_.progress));
    if (companions.projector != nullptr && paths.back() != path) {
      *companions.projector = hub::as_projector_file(path, pull_.progress);
    } else if (companions.projector != nullptr && companions.searches_folder) {
      *companions.projector = hub::find_projector(path);
    }
  }
  for (const std::string& repository : repositories_) {
    hub::PullOptions options = pull_;
    options.model = repository;
    options.take_draft_head = store_in(companions.draft_head);
    options.take_projector = store_in(companions.projector);
    paths.push_back(hub::pull_model(options));
  }
  return paths;
}

std::filesystem::path ModelSource::resolve(const Companions& companions) const {
  if (paths_.size() + repositories_.size() > 1) {
    throw ArgumentError("more than one model was named; give either -m or -hf, once");
  }
  return resolve_all(companions).front();
}

std::filesystem::path ModelSource::pull_other(const std::string& repository, hub::Role role) const {
  hub::PullOptions options = pull_;
  options.role = role;
  options.model = repository;
  options.file.clear();
  return hub::pull_model(options);
}

void add_pull_flags(Flags& flags, hub::PullOptions& options) {
  options.progress = show_progress();
  flags.add_text({"-hff,--hf-file", "FILE", "A GGUF file in that repository"}, options.file);
  flags.add_text({"-hft,--hf-token", "TOKEN", "An access token (default: HF_TOKEN)"},
                 options.token);
  flags.add_switch("--offline", "Use only what is already downloaded", options.offline);
}

void add_models_dir_flag(Flags& flags, std::vector<std::filesystem::path>& folders) {
  flags.add({"--models-dir", "PATH", "A further folder of models; may be repeated"},
            [&](const std::string& path) {
              if (std::error_code ignored; !std::filesystem::is_directory(path, ignored)) {
                throw ArgumentError("it must be a folder that exists");
              }
              folders.emplace_back(path);
            });
}

void require_speech_model(const std::filesystem::path& path) {
  if (!speech::is_speech_model(path)) {
    // Reading it explains a file that is no model at all.
    const Metadata metadata = GgufFile::read_metadata(path);
    throw ArgumentError(
        "{} is a model of the family {}, not a speech model; use `kamerton run`, or a Whisper "
        "model such as -hf openai/whisper-base",
        path.string(), quote(metadata.get<std::string_view>("general.architecture", "")));
  }
}

std::string describe_model(const Model& model, const Metadata& metadata) {
  const std::string_view type =
      hub::file_type_name(metadata.get<std::int64_t>("general.file_type", -1));
  const double millions = static_cast<double>(model.parameters) / 1e6;
  return fmt::format(
      "{} {} {}", model.family,
      millions < 999 ? fmt::format("{:.3g}M", millions) : fmt::format("{:.1f}B", millions / 1000),
      type.empty() ? "mixed" : type);
}

}  // namespace kamerton::cli
