#include <algorithm>
#include <chrono>

#include "base/cache_folder.h"
#include "base/error.h"
#include "base/units.h"
#include "base/utf8.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/values.h"
#include "engine/cache/entry_file.h"
#include "formats/diagnosis.h"
#include "hub/local_models.h"
#include "service/options.h"

namespace kamerton::cli {
namespace {

std::uint64_t size_of(const CachedModel& model) {
  std::uint64_t bytes = 0;
  for (const EntryFile& file : model.files) {
    bytes += file.bytes;
  }
  return bytes;
}

void print_row(const CachedModel& model) {
  const std::chrono::nanoseconds used(std::ranges::max(model.files, {}, &EntryFile::used).used);
  output("{}  {:>7}  {:>10}  {}  {}\n", model.folder.filename().string(), model.files.size(),
         format_bytes(size_of(model)),
         format_local_time(std::chrono::duration_cast<std::chrono::seconds>(used).count()),
         repair_utf8(model.description));
}

/// All that Kamerton writes unasked, besides prompts.
void print_other_folders() {
  const hub::ModelFolders models = hub::ModelFolders::from_environment();
  for (const auto& [folder, content] :
       {std::pair(models.hub_cache, "downloads, shared with other tools; see `kamerton list`"),
        std::pair(models.converted, "converted models; see `kamerton list`"),
        std::pair(cache_folder() / "tuning", "tuning profiles"),
        std::pair(cache_folder() / "opencl", "compiled OpenCL kernels"),
        std::pair(cache_folder() / "vulkan", "compiled Vulkan kernels"),
        std::pair(state_folder(), "the secret that prompts are encrypted with")}) {
    if (const std::uint64_t bytes = hub::tree_bytes(folder); bytes > 0) {
      output("{} in {}: {}\n", format_bytes(bytes), folder.string(), content);
    }
  }
}

}  // namespace

void cache_command(Arguments arguments) {
  Flags flags("cache", "Shows all that Kamerton keeps on disk, or clears the prompts there.");
  bool clear = false;
  std::string key;
  flags.add({"ACTION", "TEXT", "list (the default) or clear"}, [&](const std::string& value) {
    clear = parse_word(value, {"list", "clear"}) == 1;
  });
  flags.add_text({"--key", "KEY", "Only the model whose key, as listed, starts with this"}, key);
  if (!flags.parse(arguments)) {
    return;
  }
  const std::filesystem::path folder = default_cache_folder();
  if (folder.empty()) {
    throw ArgumentError("there is no place for a cache; set HOME or XDG_CACHE_HOME");
  }
  std::vector<CachedModel> models = list_cached_models(folder);
  std::erase_if(models, [&](const CachedModel& model) {
    return !model.folder.filename().string().starts_with(key);
  });
  if (models.empty() && !key.empty()) {
    throw ArgumentError("no key starts with {}; `kamerton cache` lists them", quote(key));
  }

  std::uint64_t total = 0;
  for (const CachedModel& model : models) {
    if (clear) {
      remove_cached_model(model);
    } else if (!model.files.empty()) {
      if (total == 0) {
        output("{:<16}  {:>7}  {:>10}  {:<16}  {}\n", "Key", "Entries", "Size", "Last used",
               "Model");
      }
      print_row(model);
    }
    total += size_of(model);
  }
  output("{} {} {}\n", format_bytes(total), clear ? "cleared from" : "in", folder.string());
  if (!clear && key.empty()) {
    print_other_folders();
  }
}

}  // namespace kamerton::cli
