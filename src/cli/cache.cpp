#include <fmt/chrono.h>

#include <algorithm>
#include <chrono>
#include <ctime>

#include "base/error.h"
#include "base/units.h"
#include "base/utf8.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/values.h"
#include "engine/cache/entry_file.h"
#include "formats/diagnosis.h"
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
  const std::time_t seconds = std::chrono::duration_cast<std::chrono::seconds>(used).count();
  std::tm local{};
  localtime_r(&seconds, &local);
  output("{}  {:>7}  {:>10}  {:%Y-%m-%d %H:%M}  {}\n", model.folder.filename().string(),
         model.files.size(), format_bytes(size_of(model)), local, repair_utf8(model.description));
}

}  // namespace

void cache_command(Arguments arguments) {
  Flags flags("cache", "Lists or clears the prompts that `kamerton serve` keeps on disk.");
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
}

}  // namespace kamerton::cli
