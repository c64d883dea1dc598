#include "hub/local_models.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <functional>
#include <iterator>
#include <set>
#include <span>
#include <tuple>
#include <utility>

#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"
#include "hub/convert/convert.h"
#include "hub/download/cached_repository.h"
#include "hub/download/selection.h"
#include "hub/download/settings.h"
#include "hub/model_summary.h"
#include "hub/names.h"
#include "hub/ollama_store.h"

namespace kamerton::hub {
namespace {

namespace fs = std::filesystem;

using LocalModels = std::vector<LocalModel>;

/// Enough for a copy of LM Studio's layout, with a folder for each split model.
constexpr int deepest_subfolder = 3;

/// A name without what Ollama's clients add to it.
std::string_view bare_name(std::string_view name) {
  constexpr std::string_view host = "hf.co/";
  constexpr std::string_view tag = ":latest";
  name.remove_prefix(name.starts_with(host) ? host.size() : 0);
  name.remove_suffix(name.ends_with(tag) ? tag.size() : 0);
  return name;
}

/// The files in a folder, and in its subfolders to that depth.
Revision read_folder(const fs::path& folder, int depth) {
  Revision revision;
  std::error_code error;
  constexpr auto options = fs::directory_options::follow_directory_symlink |
                           fs::directory_options::skip_permission_denied;
  for (fs::recursive_directory_iterator entry(folder, options, error), end; entry != end;
       entry.increment(error)) {
    if (entry.depth() >= depth) {
      entry.disable_recursion_pending();
    }
    if (std::error_code ignored; entry->is_regular_file(ignored)) {
      revision.files.push_back(
          {.path = entry->path().lexically_relative(folder), .size = entry->file_size(ignored)});
    }
  }
  return revision;
}

/// The models among a folder's files, each named by its file. The one that `-hf` would take with no
/// type comes first.
LocalModels models_among(const Revision& revision, const fs::path& folder, Source source,
                         Neighbors neighbors = Neighbors::related) {
  LocalModels models;
  for (const std::vector<RepositoryFile>& files : whole_models(revision)) {
    const std::string& first = files.front().path;
    LocalModel& model =
        models.emplace_back(LocalModel::of_file(model_stem(first), source, folder / first));
    model.file = first;
    if (const RepositoryFile* projector = select_projector(revision, files.front(), neighbors)) {
      model.projector = folder / projector->path;
    }
    for (const RepositoryFile& shard : std::span(files).subspan(1)) {
      model.bytes += shard.size;
    }
  }
  return models;
}

/// Renames models that are named by their files to GROUP:TYPE, or to GROUP:FILE where the type does
/// not tell them apart. GROUP alone stands for the first.
void name_as_group(LocalModels& models, const std::string& group) {
  std::set<std::string> taken;
  for (LocalModel& model : models) {
    const std::string stem = model.name;
    const std::string type = type_in_name(stem);
    // One repository has whisper.cpp's files for every size of model.
    const bool by_type =
        !type.empty() && model.path.extension() != ".bin" && taken.insert(type).second;
    model.name = fmt::format("{}:{}", group, by_type ? type : stem);
    if (by_type && upper_case(stem).ends_with("-UD-" + type)) {
      model.aliases.push_back(fmt::format("{}:UD-{}", group, type));
    }
  }
  if (!models.empty()) {
    models.front().aliases.push_back(group);
  }
}

void append(LocalModels& models, LocalModels more) {
  std::ranges::move(more, std::back_inserter(models));
}

LocalModels list_own_folder(const fs::path& folder) {
  LocalModels models =
      models_among(read_folder(folder, 0), folder, Source::models_dir, Neighbors::unrelated);
  for (const fs::path& inner : newest_first(folder)) {
    LocalModels group =
        models_among(read_folder(inner, deepest_subfolder), inner, Source::models_dir);
    if (group.size() == 1) {
      group.front().name = inner.filename();
    } else {
      name_as_group(group, inner.filename());
    }
    append(models, std::move(group));
  }
  return models;
}

/// The reverse of `folder_name`. Empty for any other name.
std::string repository_of(std::string_view folder) {
  return folder.find("--") == std::string_view::npos ? "" : replace_all(folder, "--", "/");
}

LocalModels list_repository(const fs::path& hub_cache, const std::string& repository) {
  const CachedRepository cache(hub_cache, repository);
  LocalModels models;
  for (const Revision& revision : cache.revisions()) {
    for (LocalModel& model : models_among(revision, cache.snapshot(revision), Source::cache)) {
      if (std::ranges::count(models, model.file, &LocalModel::file) == 0) {
        model.repository = repository;
        models.push_back(std::move(model));
      }
    }
  }
  std::ranges::stable_sort(models, {},
                           [](const LocalModel& model) { return preference({model.file}); });
  name_as_group(models, repository);
  return models;
}

LocalModels list_hub_cache(const fs::path& hub_cache) {
  constexpr std::string_view prefix = "models--";
  LocalModels models;
  for (const fs::path& folder : newest_first(hub_cache)) {
    if (const std::string name = folder.filename(); name.starts_with(prefix)) {
      const std::string repository = replace_all(name.substr(prefix.size()), "--", "/");
      try {
        append(models, list_repository(hub_cache, repository));
      } catch (const Error& error) {  // Such as one that another user downloaded.
        log::debug("{} is left out: {}", repository, error.what());
      }
    }
  }
  return models;
}

/// It is made from more files than its model, so it may lie in another version's folder.
fs::path newest_converted_projector(const fs::path& conversion) {
  for (const fs::path& version : newest_first(conversion.parent_path().parent_path())) {
    fs::path projector = projector_beside(version / conversion.filename());
    if (std::error_code ignored; fs::exists(projector, ignored)) {
      return projector;
    }
  }
  return {};
}

/// The newest conversion to each type, of a repository or of a checkpoint's folder.
LocalModels list_conversions(const fs::path& folder) {
  LocalModels models;
  for (const fs::path& version : newest_first(folder)) {
    for (LocalModel& model : models_among(read_folder(version, 0), version, Source::converted)) {
      if (std::ranges::count(models, model.name, &LocalModel::name) == 0) {
        model.repository = repository_of(folder.filename().string());
        model.file.clear();
        model.projector = newest_converted_projector(model.path);
        models.push_back(std::move(model));
      }
    }
  }
  if (!models.empty()) {
    const LocalModel& first = models.front();
    const std::string checkpoint = first.name.substr(0, first.name.rfind('-'));
    const std::string group = first.repository.empty() ? checkpoint : first.repository;
    name_as_group(models, group);
  }
  return models;
}

/// LM Studio keeps PUBLISHER/MODEL/FILE.
LocalModels list_lm_studio(const fs::path& folder) {
  LocalModels models;
  for (const fs::path& publisher : newest_first(folder)) {
    for (const fs::path& inner : newest_first(publisher)) {
      LocalModels group = models_among(read_folder(inner, 1), inner, Source::lm_studio);
      name_as_group(group, inner.lexically_relative(folder));
      append(models, std::move(group));
    }
  }
  return models;
}

void remove_conversion(const fs::path& path) {
  const fs::path folder = path.parent_path().parent_path();
  const auto remove_if_empty = [](const fs::path& emptied) {
    std::error_code ignored;
    fs::remove(emptied, ignored);
  };
  for (const fs::path& version : newest_first(folder)) {
    for (const char* suffix : {"", ".sha256", ".lock"}) {
      const fs::path file = version / (path.filename().string() + suffix);
      remove_tree(file);
      remove_tree(projector_beside(file));
    }
    for (const fs::path& part : voice_files_beside(version / path.filename())) {
      remove_tree(part);
    }
    remove_if_empty(version);
  }
  remove_if_empty(folder);
}

/// A model's files, and its projector unless another model has that too.
std::vector<RepositoryFile> files_to_remove(const Revision& revision, const LocalModel& model) {
  std::vector<RepositoryFile> files = select_gguf(revision, {.file = model.file});
  const RepositoryFile* projector =
      files.empty() ? nullptr : select_projector(revision, files.front());
  const auto uses_it = [&](const std::vector<RepositoryFile>& other) {
    return select_projector(revision, other.front()) == projector;
  };
  if (projector != nullptr && std::ranges::count_if(whole_models(revision), uses_it) == 1) {
    files.push_back(*projector);
  }
  if (!files.empty()) {
    std::ranges::copy(select_voice(revision, files.front()), std::back_inserter(files));
  }
  return files;
}

void remove_download(const fs::path& hub_cache, const LocalModel& model) {
  const CachedRepository cache(hub_cache, model.repository);
  std::set<std::string> removed;
  std::set<std::string> kept;
  for (const Revision& revision : cache.revisions()) {
    const std::vector<RepositoryFile> files = files_to_remove(revision, model);
    for (const RepositoryFile& file : revision.files) {
      if (std::ranges::count(files, file.path, &RepositoryFile::path) > 0) {
        remove_tree(cache.snapshot(revision) / file.path);
        removed.insert(file.hash);
      } else {
        kept.insert(file.hash);
      }
    }
  }
  for (const std::string& hash : removed) {
    if (!kept.contains(hash)) {
      remove_tree(cache.folder() / "blobs" / hash);
    }
  }
  // What is left among the blobs may be another download, under way.
  if (kept.empty() && newest_first(cache.folder() / "blobs").empty()) {
    remove_tree(cache.folder());
  }
}

}  // namespace

std::string_view name_of(Source source) {
  constexpr auto names = std::to_array<std::string_view>(
      {"flag", "preset", "models_dir", "cache", "converted", "ollama", "lm_studio"});
  return names.at(static_cast<std::size_t>(source));
}

LocalModel LocalModel::of_file(std::string name, Source source, const fs::path& path) {
  LocalModel model{.name = std::move(name), .source = source, .path = path};
  if (struct stat status{}; stat(path.c_str(), &status) == 0) {
    model.bytes = status.st_size;
    model.modified = status.st_mtime;
  }
  return model;
}

bool is_same_name(std::string_view left, std::string_view right) {
  left = bare_name(left);
  right = bare_name(right);
  return left.size() == right.size() && upper_case(left) == upper_case(right);
}

const LocalModel* find_model(const LocalModels& models, std::string_view name) {
  const auto found = find_named(models, name, std::identity());
  return found != models.end() ? &*found : nullptr;
}

fs::path find_projector(const fs::path& model) {
  const fs::path folder = model.has_parent_path() ? model.parent_path() : ".";
  const Revision revision = read_folder(folder, 0);
  const RepositoryFile* projector =
      select_projector(revision, {.path = model.filename()}, Neighbors::unrelated);
  if (projector != nullptr) {
    return folder / projector->path;
  }
  return summarize_projector(model).sees ? model : fs::path();
}

ModelFolders ModelFolders::from_environment() {
  ModelFolders folders;
  try {
    const Settings settings = Settings::from_environment("");
    folders.hub_cache = settings.hub_cache;
    folders.converted = settings.converted_cache;
  } catch (const Error& error) {
    log::warning("downloaded models are left out: {}", error.what());
  }
  const fs::path home = environment_variable("HOME");
  if (!home.empty()) {
    folders.ollama = {home / ".ollama/models"};
    folders.lm_studio = {home / ".lmstudio/models", home / ".cache/lm-studio/models"};
  }
  // Its installer runs it as a user of its own.
  folders.ollama.emplace_back("/usr/share/ollama/.ollama/models");
  if (const std::string_view store = environment_variable("OLLAMA_MODELS"); !store.empty()) {
    folders.ollama = {store};
  }
  return folders;
}

LocalModels list_models(const ModelFolders& folders) {
  LocalModels models;
  const auto add = [&](const std::vector<fs::path>& places, LocalModels (*list)(const fs::path&)) {
    for (const fs::path& place : places) {
      append(models, list(place));
    }
  };
  add(folders.own, list_own_folder);
  add({folders.hub_cache}, list_hub_cache);
  add(newest_first(folders.converted), list_conversions);
  add(folders.ollama, list_ollama_store);
  add(folders.lm_studio, list_lm_studio);

  std::set<std::string> taken;
  const auto is_taken = [&](const std::string& name) {
    return !taken.insert(upper_case(bare_name(name))).second;
  };
  std::erase_if(models, [&](const LocalModel& model) { return is_taken(model.name); });
  for (LocalModel& model : models) {
    std::erase_if(model.aliases, is_taken);
  }
  std::ranges::sort(models, {},
                    [](const LocalModel& model) { return std::tie(model.source, model.name); });
  return models;
}

void require_removable(const LocalModel& model) {
  if (model.source == Source::ollama) {
    throw ArgumentError("{0} is Ollama's, and Kamerton only reads it; run `ollama rm {0}`",
                        model.name);
  }
  if (model.source != Source::cache && model.source != Source::converted) {
    throw ArgumentError("Kamerton did not download {}, and only reads it; its file is {}",
                        model.name, model.path.string());
  }
}

void remove_model(const ModelFolders& folders, const LocalModel& model) {
  require_removable(model);
  if (model.source == Source::cache) {
    remove_download(folders.hub_cache, model);
  } else {
    remove_conversion(model.path);
  }
}

std::vector<fs::path> repository_folders(const ModelFolders& folders, std::string_view repository) {
  const ModelName name = ModelName::parse(repository, "");
  if (!name.file_type.empty() || !name.file.empty()) {
    throw ArgumentError("{} names one model; the whole repository is {}", repository,
                        name.repository);
  }
  std::vector<fs::path> found{CachedRepository(folders.hub_cache, name.repository).folder(),
                              folders.converted / folder_name(name.repository)};
  std::erase_if(found, [&](const fs::path& folder) {
    std::error_code ignored;
    return folders.hub_cache.empty() || !fs::is_directory(folder, ignored);
  });
  return found;
}

void remove_tree(const fs::path& path) {
  std::error_code error;
  if (fs::remove_all(path, error); error) {
    throw FileError("cannot delete {}: {}", path.string(), error.message());
  }
}

std::uint64_t tree_bytes(const fs::path& folder) {
  std::uint64_t bytes = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator
           entry(folder, fs::directory_options::skip_permission_denied, error),
       end;
       entry != end; entry.increment(error)) {
    if (struct stat status{}; lstat(entry->path().c_str(), &status) == 0) {
      bytes += S_ISREG(status.st_mode) ? status.st_size : 0;
    }
  }
  return bytes;
}

}  // namespace kamerton::hub
