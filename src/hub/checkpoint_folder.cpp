#include "hub/checkpoint_folder.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "hub/conversion_cache.h"
#include "hub/convert/convert.h"
#include "hub/download/cached_repository.h"
#include "hub/download/digest.h"
#include "hub/download/settings.h"
#include "hub/local_models.h"

namespace kamerton::hub {
namespace {

namespace fs = std::filesystem;

/// Hashing gigabytes would slow every start, so a file's size and time stand for its contents.
std::vector<RepositoryFile> checkpoint_files(const fs::path& folder) {
  std::vector<RepositoryFile> files;
  for (const fs::path& inner : {folder, folder / "1_Pooling", folder / "2_Dense",
                                folder / "3_Dense", folder / "audio_detokenizer"}) {
    for (const fs::path& path : newest_first(inner)) {
      const fs::path type = path.extension();
      if (type == ".json" || type == ".safetensors" || type == ".model" || type == ".jinja") {
        std::error_code ignored;
        files.push_back(
            {path.lexically_relative(folder),
             fmt::format("{} {}", fs::file_size(path, ignored),
                         fs::last_write_time(path, ignored).time_since_epoch().count())});
      }
    }
  }
  std::ranges::sort(files, {}, &RepositoryFile::path);
  return files;
}

bool is_checkpoint(const fs::path& path) {
  std::error_code ignored;
  return !path.empty() && fs::exists(path / "config.json", ignored);
}

enum class Part { model, projector };

fs::path convert_part_once(const fs::path& path, Part part, const ProgressCallback& progress) {
  const fs::path folder = fs::canonical(path);
  const std::string name = folder.filename();
  Digest place(Digest::Kind::sha256);
  place.add(folder.string());
  const fs::path own = Settings::from_environment("").converted_cache /
                       ("checkpoint-" + place.finish().substr(0, 16));
  const fs::path file = fmt::format("{}-{}.gguf", name, default_conversion);
  const ConversionCache cache(own, part == Part::model ? file : projector_beside(file),
                              Scrutiny::quick);
  const std::vector<RepositoryFile> files = checkpoint_files(folder);
  if (const std::optional<fs::path> converted = cache.current(files)) {
    return *converted;
  }
  if (part == Part::model) {
    log::info("{} is converted to {} once; `kamerton convert` writes other types", path.string(),
              default_conversion);
  }
  const auto convert = part == Part::model ? convert_model : convert_projector;
  fs::path converted = cache.make(files, [&](const fs::path& output) {
    convert(folder, output,
            {.file_type = std::string(default_conversion), .name = name, .progress = progress});
  });
  // A folder that is being trained would otherwise leave a conversion behind at each change.
  for (const fs::path& version : newest_first(own)) {
    if (version != converted.parent_path()) {
      remove_tree(version);
    }
  }
  return converted;
}

}  // namespace

fs::path as_model_file(const fs::path& path, const ProgressCallback& progress) {
  return is_checkpoint(path) ? convert_part_once(path, Part::model, progress) : path;
}

fs::path as_projector_file(const fs::path& path, const ProgressCallback& progress) {
  try {
    if (is_checkpoint(path) && has_tower(path)) {
      return convert_part_once(path, Part::projector, progress);
    }
  } catch (const Error& error) {
    log::warning("the projector of {} was not made: {}", path.string(), error.what());
  }
  return {};
}

}  // namespace kamerton::hub
