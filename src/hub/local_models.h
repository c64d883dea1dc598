#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

/// The models that are on this machine already. Nothing here reaches the network.
namespace kamerton::hub {

/// Of two models with one name, the one from the earlier source has it.
enum class Source { flag, preset, models_dir, cache, converted, ollama, lm_studio };

/// "models_dir".
std::string_view name_of(Source source);

/// What an Ollama manifest adds to a model's file.
struct Modelfile {
  std::string digest;  ///< The file's SHA-256.
  std::string system;
  std::string parameters;  ///< Empty, or a JSON object of Ollama's `options`.
  std::vector<std::filesystem::path> adapters;
};

struct LocalModel {
  std::string name;
  std::vector<std::string> aliases;
  Source source = Source::flag;
  std::filesystem::path path;       ///< Its only file, or its first shard.
  std::filesystem::path projector;  ///< Empty if it has none.
  std::uint64_t bytes = 0;          ///< Of all its shards.
  std::int64_t modified = 0;        ///< Seconds since 1970.
  std::string repository;  ///< "owner/name", if it is in the hub's cache or converted from it.
  std::string file;        ///< Its path in that repository, unless it is converted.
  Modelfile modelfile;

  /// With the file's size and time, or zeros if it is absent.
  static LocalModel of_file(std::string name, Source source, const std::filesystem::path& path);
};

/// Whether two names stand for one model. Letter case does not count, nor do the ":latest" and the
/// "hf.co/" that Ollama's clients add.
bool is_same_name(std::string_view left, std::string_view right);

/// The first item whose model has that name, or else that alias.
auto find_named(auto& items, std::string_view name, const auto& model_of) {
  const auto is_it = [&](const std::string& own) { return is_same_name(own, name); };
  const auto named = std::ranges::find_if(
      items, [&](const LocalModel& model) { return is_it(model.name); }, model_of);
  const auto has_alias = [&](const LocalModel& model) {
    return std::ranges::any_of(model.aliases, is_it);
  };
  return named != items.end() ? named : std::ranges::find_if(items, has_alias, model_of);
}

/// The same, or null.
const LocalModel* find_model(const std::vector<LocalModel>& models, std::string_view name);

/// The projector beside a model's file: one that is named after it, or one that names no model if
/// the folder holds no other. Or else the file itself, if it holds a tower, or an empty path.
std::filesystem::path find_projector(const std::filesystem::path& model);

/// Where models are looked for. A folder need not exist.
struct ModelFolders {
  /// All but `own`, by the variables and defaults of the programs that fill them.
  static ModelFolders from_environment();

  std::vector<std::filesystem::path> own;  ///< --models-dir.
  std::filesystem::path hub_cache;
  std::filesystem::path converted;
  std::vector<std::filesystem::path> ollama;
  std::vector<std::filesystem::path> lm_studio;
};

/// By source and then by name. It goes by the files' names, and opens no model.
std::vector<LocalModel> list_models(const ModelFolders& folders);

/// Throws ArgumentError unless a model is in the hub's cache or among our conversions.
void require_removable(const LocalModel& model);
/// Throws the same, and FileError.
void remove_model(const ModelFolders& folders, const LocalModel& model);

/// The folders that hold what is downloaded and converted of a repository. Throws ArgumentError
/// unless it is "owner/name".
std::vector<std::filesystem::path> repository_folders(const ModelFolders& folders,
                                                      std::string_view repository);

/// Deletes a file, or a folder with all that it holds. Throws FileError.
void remove_tree(const std::filesystem::path& path);
/// The size of the files under a folder, without following links.
std::uint64_t tree_bytes(const std::filesystem::path& folder);

}  // namespace kamerton::hub
