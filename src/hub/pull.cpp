#include "hub/pull.h"

#include <limits>
#include <map>
#include <optional>

#include "base/atomic_file.h"
#include "base/log.h"
#include "formats/diagnosis.h"
#include "formats/safetensors.h"
#include "hub/convert/convert.h"
#include "hub/convert/file_type.h"
#include "hub/convert/source_model.h"
#include "hub/download/cached_repository.h"
#include "hub/download/digest.h"
#include "hub/download/file_lock.h"
#include "hub/download/selection.h"

namespace kamerton::hub {
namespace {

namespace fs = std::filesystem;

/// Raise it when the converter's output changes, so that cached conversions are made again.
constexpr int conversion_version = 1;
/// As good as the original in practice, at half the size.
constexpr std::string_view default_conversion = "Q8_0";

class Pull {
 public:
  explicit Pull(const PullOptions& options)
      : options_(options),
        name_(ModelName::parse(options.model, options.file)),
        settings_(Settings::from_environment(options.token)),
        cache_(settings_.hub_cache, name_.repository),
        conversions_(settings_.converted_cache / folder_name(name_.repository)) {}

  fs::path run() {
    if (!name_.file.empty() && !name_.file_type.empty()) {
      log::info("-hff names the file, so the file type {} is not used", name_.file_type);
    }
    if (options_.offline || settings_.offline) {
      if (const std::optional<fs::path> path = from_cache()) {
        return *path;
      }
      throw NetworkError(
          "{} is not in the cache at {}; pull it once without --offline or HF_HUB_OFFLINE",
          name_.file.empty() ? options_.model : name_.file, settings_.hub_cache.string());
    }
    try {
      remote_.emplace(settings_, name_.repository);
      const Revision revision = remote_->list();
      if (const std::optional<fs::path> path = from_revision(revision)) {
        cache_.set_main(revision);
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

 private:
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
    // A conversion outlives the weights it was made from, which people delete to save space.
    if (converted_type() != nullptr) {
      for (const fs::path& folder : newest_first(conversions_)) {
        if (!is_absent(folder / converted_name())) {
          return folder / converted_name();
        }
      }
    }
    return std::nullopt;
  }

  std::optional<fs::path> from_revision(const Revision& revision) {
    if (const std::vector<RepositoryFile> files = select_gguf(revision, name_); !files.empty()) {
      fetch(revision, files);
      return cache_.snapshot(revision) / files.front().path;
    }
    std::vector<RepositoryFile> files = select_checkpoint(revision);
    if (files.empty() || converted_type() == nullptr || !add_shards(revision, files)) {
      return std::nullopt;
    }
    return convert_once(revision, files);
  }

  /// Adds the files that an index lists. Returns false if the cache lacks one and we are offline.
  bool add_shards(const Revision& revision, std::vector<RepositoryFile>& files) {
    if (files.back().path != safetensors_index_name) {
      return true;
    }
    fetch(revision, files);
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
    // Named by its inputs, a conversion is not repeated for a commit that changes only the README.
    Digest inputs(Digest::Kind::sha256);
    for (const RepositoryFile& file : files) {
      inputs.add(fmt::format("{} {}\n", file.hash, file.path));
    }
    fs::path path = conversions_ / fmt::format("v{}-{:.16}", conversion_version, inputs.finish()) /
                    converted_name();
    if (!is_absent(path)) {
      return path;
    }
    // Refuse a model that cannot be converted before downloading gigabytes of it.
    fetch(revision, files.first(1));
    check_family(cache_.snapshot(revision) / files.front().path);
    fetch(revision, files);

    const Descriptor lock = lock_file(path.string() + ".lock", "converting " + name_.repository);
    if (is_absent(path)) {
      convert_model(cache_.snapshot(revision), path,
                    {.file_type = std::string(converted_type()->name),
                     .name = model_name(),
                     .progress = options_.progress});
    }
    return path;
  }

  void fetch(const Revision& revision, std::span<const RepositoryFile> files) {
    if (remote_) {
      for (const RepositoryFile& file : files) {
        cache_.fetch(*remote_, revision, file, options_.progress);
      }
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

  [[nodiscard]] std::string converted_name() const {
    return fmt::format("{}-{}.gguf", model_name(), converted_type()->name);
  }

  const PullOptions& options_;
  ModelName name_;
  Settings settings_;
  CachedRepository cache_;
  fs::path conversions_;
  std::optional<RemoteRepository> remote_;  ///< Empty while only the cache is used.
};

}  // namespace

fs::path pull_model(const PullOptions& options) {
  return Pull(options).run();
}

}  // namespace kamerton::hub
