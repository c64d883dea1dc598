#include "hub/pull.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <set>

#include "base/log.h"
#include "formats/diagnosis.h"
#include "formats/gguf/reader.h"
#include "formats/safetensors.h"
#include "hub/conversion_cache.h"
#include "hub/convert/convert.h"
#include "hub/convert/file_type.h"
#include "hub/convert/source_model.h"
#include "hub/download/cached_repository.h"
#include "hub/download/selection.h"

namespace kamerton::hub {
namespace {

namespace fs = std::filesystem;

class Pull {
 public:
  explicit Pull(const PullOptions& options)
      : options_(options),
        settings_(Settings::from_environment(options.token)),
        name_(ModelName::parse(options.model, options.file, settings_.endpoint)),
        cache_(settings_.hub_cache, name_.repository) {
    name_.role = options.role;
    if (name_.role == Role::models_dflash) {
      name_.file_type = name_.file = "";
    } else if (converted_type() != nullptr) {
      const fs::path folder = settings_.converted_cache / folder_name(name_.repository);
      const std::string file = fmt::format("{}-{}.gguf", model_name(), converted_type()->name);
      const Scrutiny scrutiny = options.repair ? Scrutiny::thorough : Scrutiny::quick;
      conversions_.emplace(folder, file, scrutiny);
      if (options.take_projector) {
        projectors_.emplace(folder, projector_beside(file), scrutiny);
      }
    }
  }

  fs::path run() {
    fs::path model = find_model();
    if (projectors_) {
      if (const auto projector = projector_ ? projector_ : projectors_->newest()) {
        options_.take_projector(*projector);
      }
    }
    return model;
  }

 private:
  fs::path find_model() {
    if (!name_.file.empty() && !name_.file_type.empty()) {
      log::info("-hff names the file, so the file type {} is not used", name_.file_type);
    }
    if (options_.offline || settings_.offline) {
      if (const std::optional<fs::path> path = from_cache()) {
        return *path;
      }
      throw NetworkError(
          "{} is not in the cache at {}, or is damaged there; pull it once without --offline or a "
          "variable such as HF_HUB_OFFLINE",
          name_.file.empty() ? options_.model : name_.file, settings_.hub_cache.string());
    }
    try {
      remote_.emplace(settings_, name_.repository);
      const Revision revision = remote_->list(!is_cached());
      if (const std::optional<fs::path> path = from_revision(revision)) {
        cache_.set_main(revision);
        return *path;
      }
      if (const std::optional<fs::path> path = kept_conversion()) {
        log::warning("{} no longer has the weights that {} was made from", name_.repository,
                     path->filename().string());
        return *path;
      }
      throw_no_match(revision, name_);
    } catch (const NetworkError& error) {
      remote_.reset();
      if (const std::optional<fs::path> path = from_cache()) {
        log::warning("using the cached {}: {}", path->filename().string(), error.what());
        return *path;
      }
      throw;
    }
  }

  std::optional<fs::path> from_cache() {
    // Each file type lies in the snapshot of the day that it was pulled, so look at them all.
    std::multimap<std::ptrdiff_t, Revision> ranked;
    for (const Revision& revision : cache_.revisions()) {
      const std::vector<RepositoryFile> files = select_gguf(revision, name_);
      ranked.emplace(
          files.empty() ? std::numeric_limits<std::ptrdiff_t>::max() : preference(files.front()),
          revision);
    }
    for (const auto& [rank, revision] : ranked) {
      if (std::optional<fs::path> path = from_revision(revision)) {
        return path;
      }
    }
    return kept_conversion();
  }

  /// A conversion whose weights are gone: of these files or, with none, of any.
  [[nodiscard]] std::optional<fs::path> kept_conversion(
      std::span<const RepositoryFile> files = {}) const {
    std::optional<fs::path> path = conversions_ ? conversions_->newest(files) : std::nullopt;
    if (path && ConversionCache::is_outdated(*path)) {
      log::warning(
          "{} was made by another version of the converter, from weights that are gone; `kamerton "
          "pull {}` makes it again while the hub has them",
          path->filename().string(), options_.model);
    }
    return path;
  }

  /// Whether the cache seems to have something to fall back on.
  [[nodiscard]] bool is_cached() const {
    return (conversions_ && conversions_->has_any()) ||
           std::ranges::any_of(cache_.revisions(), [&](const Revision& revision) {
             return !select_gguf(revision, name_).empty();
           });
  }

  std::optional<fs::path> from_revision(const Revision& revision) {
    if (const std::vector<RepositoryFile> files = select_gguf(revision, name_); !files.empty()) {
      fs::path path = cache_.snapshot(revision) / files.front().path;
      fetch(revision, files,
            options_.repair || (remote_ && path.extension() == ".gguf" && !opens_as_gguf(path)));
      projectors_.reset();  // The model is no conversion.
      fetch_draft_head(revision, files.front(), path);
      for (const RepositoryFile& part : select_voice(revision, files.front())) {
        fetch_companion(revision, part, "voice's file", [](const fs::path& /*found_by_name*/) {});
      }
      if (const RepositoryFile* projector = select_projector(revision, files.front());
          projector != nullptr && options_.take_projector) {
        fetch_companion(revision, *projector, "projector", options_.take_projector);
      }
      return path;
    }
    std::vector<RepositoryFile> files = select_checkpoint(revision);
    if (files.empty() || !conversions_ || !add_shards(revision, files)) {
      return std::nullopt;
    }
    try {
      fs::path path = convert_once(revision, files);
      convert_tower_once(revision, files, path);
      return path;
    } catch (const ResourceError& error) {
      std::optional<fs::path> older = conversions_->newest(files);
      if (!older) {
        throw;
      }
      log::warning("using the outdated {}: {}", older->filename().string(), error.what());
      return older;
    }
  }

  void fetch_draft_head(const Revision& revision, const RepositoryFile& model,
                        const fs::path& model_path) {
    const RepositoryFile* head =
        options_.take_draft_head ? select_draft_head(revision, model) : nullptr;
    if (head == nullptr || !opens_as_gguf(model_path) ||
        holds_draft_head(GgufFile::open(model_path).tensors())) {
      return;
    }
    fetch_companion(revision, *head, "MTP head", options_.take_draft_head);
  }

  /// Passes the path of a file that the model can do without to `take`, or else warns.
  void fetch_companion(const Revision& revision, const RepositoryFile& file, std::string_view kind,
                       const std::function<void(const fs::path&)>& take) {
    const fs::path path = cache_.snapshot(revision) / file.path;
    try {
      fetch(revision, {&file, 1}, options_.repair || (remote_ && !opens_as_gguf(path)));
      take(path);
    } catch (const Error& error) {
      log::warning("the {} {} was not fetched: {}", kind, quote(file.path), error.what());
    }
  }

  /// Adds the files that an index lists. Returns false if the cache lacks one and we are offline.
  bool add_shards(const Revision& revision, std::vector<RepositoryFile>& files) {
    if (files.back().path != safetensors_index_name) {
      return true;
    }
    fetch(revision, files, true);
    for (const std::string& name :
         safetensors_shard_names(cache_.snapshot(revision) / files.back().path)) {
      const RepositoryFile* shard = revision.find(name);
      if (shard == nullptr && remote_) {
        throw FileError("{} lacks {}, which its index lists; choose another repository",
                        name_.repository, quote(name));
      }
      if (shard == nullptr) {
        return false;
      }
      files.push_back(*shard);
    }
    return true;
  }

  fs::path convert_once(const Revision& revision, std::span<const RepositoryFile> files) {
    if (const std::optional<fs::path> path = conversions_->current(files)) {
      return *path;
    }
    // The text model's weights come last. Those in a folder are a small step's after it.
    const auto weights = std::ranges::find_if(files, [](const RepositoryFile& file) {
      return file.path.ends_with(".safetensors") && file.path.find('/') == std::string::npos;
    });
    if (!options_.repair && !is_downloaded(revision, {weights, files.end()})) {
      if (const std::optional<fs::path> path = kept_conversion(files)) {
        return *path;
      }
    }
    // Refuse a model that cannot be converted before downloading gigabytes of it.
    const fs::path folder = cache_.snapshot(revision);
    fetch(revision, files.first(1), true);
    check_family(folder / files.front().path);
    fetch(revision, {files.begin(), weights}, true);
    std::uint64_t weight_bytes = 0;
    for (const RepositoryFile& file : std::span(weights, files.end())) {
      weight_bytes += file.size;
    }
    check_checkpoint(folder, weight_bytes);
    fetch(revision, files, true);

    return conversions_->make(
        files, [&](const fs::path& path) { convert_model(folder, path, convert_options()); });
  }

  /// Sets `projector_` if the checkpoint with these files has a tower, and that can be converted.
  void convert_tower_once(const Revision& revision, std::span<const RepositoryFile> files,
                          const fs::path& model) {
    std::vector<RepositoryFile> inputs = select_processor_files(revision);
    // A model that speaks has an encoder, whose settings need no file of their own.
    std::error_code ignored;
    const bool speaks = fs::exists(voice_files_beside(model).front(), ignored);
    if (!projectors_ || (inputs.empty() && !speaks)) {
      return;
    }
    inputs.insert(inputs.end(), files.begin(), files.end());
    projector_ = projectors_->current(inputs);
    // As for the model, deleted weights are fetched again only to repair it.
    if (projector_ || (!options_.repair && !is_downloaded(revision, files))) {
      return;
    }
    try {
      const fs::path folder = cache_.snapshot(revision);
      fetch(revision, files.first(1), true);
      if (has_tower(folder)) {
        fetch(revision, inputs, true);
        projector_ = projectors_->make(inputs, [&](const fs::path& path) {
          convert_projector(folder, path, convert_options());
        });
      }
    } catch (const Error& error) {
      log::warning("the projector of {} was not made: {}", name_.repository, error.what());
    }
  }

  [[nodiscard]] ConvertOptions convert_options() const {
    return {.file_type = std::string(converted_type()->name),
            .name = model_name(),
            .progress = options_.progress};
  }

  /// Whether the cache has these files, in any revision.
  [[nodiscard]] bool is_downloaded(const Revision& revision,
                                   std::span<const RepositoryFile> files) const {
    return std::ranges::all_of(
        files, [&](const RepositoryFile& file) { return cache_.has(revision, file); });
  }

  /// With `verify`, a file that is cached already must match its hash, as a new download must.
  void fetch(const Revision& revision, std::span<const RepositoryFile> files, bool verify) {
    if (!remote_) {
      return;
    }
    for (const RepositoryFile& file : files) {
      if (verify && verified_.insert(file.path).second) {
        cache_.drop_if_damaged(revision, file);
      }
      cache_.fetch(*remote_, revision, file, options_.progress);
    }
  }

  /// Null if what is asked for cannot come from converting.
  [[nodiscard]] const FileType* converted_type() const {
    const std::string_view wanted = name_.file_type.empty() ? default_conversion : name_.file_type;
    return name_.file.empty() ? find_file_type(wanted) : nullptr;
  }

  [[nodiscard]] std::string model_name() const {
    return name_.repository.substr(name_.repository.find('/') + 1);
  }

  const PullOptions& options_;
  Settings settings_;
  ModelName name_;
  CachedRepository cache_;
  std::optional<ConversionCache> conversions_;  ///< Empty if no conversion would do.
  std::optional<ConversionCache> projectors_;   ///< Empty unless a converted one is wanted.
  std::optional<fs::path> projector_;           ///< Today's conversion.
  std::set<std::string> verified_;              ///< The paths of the files that have been hashed.
  std::optional<RemoteRepository> remote_;      ///< Empty while only the cache is used.
};

}  // namespace

fs::path pull_model(const PullOptions& options) {
  return Pull(options).run();
}

}  // namespace kamerton::hub
