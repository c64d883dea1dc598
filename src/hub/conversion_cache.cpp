#include "hub/conversion_cache.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "base/atomic_file.h"
#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/gguf/reader.h"
#include "hub/convert/source_model.h"
#include "hub/download/cached_repository.h"
#include "hub/download/digest.h"
#include "hub/download/file_lock.h"

namespace kamerton::hub {
namespace {

namespace fs = std::filesystem;

std::string version_prefix() {
  return fmt::format("v{}-", converter_version);
}

/// Named by its inputs, a conversion is not repeated for a commit that changes only the README.
std::string digest_of(std::span<const RepositoryFile> inputs) {
  Digest digest(Digest::Kind::sha256);
  for (const RepositoryFile& file : inputs) {
    digest.add(fmt::format("{} {}\n", file.hash, file.path));
  }
  return digest.finish().substr(0, 16);
}

fs::path record_of(const fs::path& conversion) {
  return conversion.string() + ".sha256";
}

std::string hash_of(const fs::path& conversion) {
  return hash_file(conversion, Digest(Digest::Kind::sha256));
}

}  // namespace

bool opens_as_gguf(const fs::path& path) {
  try {
    GgufFile::open(path);
    return true;
  } catch (const FileError&) {
    return false;
  } catch (const UnsupportedError&) {
    return false;
  }
}

ConversionCache::ConversionCache(fs::path folder, std::string name, Scrutiny scrutiny)
    : folder_(std::move(folder)), name_(std::move(name)), scrutiny_(scrutiny) {}

std::optional<fs::path> ConversionCache::current(std::span<const RepositoryFile> inputs) const {
  const fs::path path = path_for(inputs);
  return is_intact(path) ? std::optional(path) : std::nullopt;
}

std::optional<fs::path> ConversionCache::newest(std::span<const RepositoryFile> inputs) const {
  const std::string suffix = inputs.empty() ? "" : digest_of(inputs);
  for (const fs::path& folder : newest_first(folder_)) {
    if (folder.string().ends_with(suffix) && is_intact(folder / name_)) {
      return folder / name_;
    }
  }
  return std::nullopt;
}

bool ConversionCache::has_any() const {
  return std::ranges::any_of(newest_first(folder_),
                             [&](const fs::path& folder) { return !is_absent(folder / name_); });
}

bool ConversionCache::is_outdated(const fs::path& conversion) {
  return !conversion.parent_path().filename().string().starts_with(version_prefix());
}

fs::path ConversionCache::make(std::span<const RepositoryFile> inputs,
                               const std::function<void(const fs::path&)>& convert) const {
  fs::path path = path_for(inputs);
  const Descriptor lock = lock_file(path.string() + ".lock", "writing " + name_);
  if (!is_intact(path)) {
    convert(path);
    write_atomically(record_of(path), hash_of(path));
  }
  return path;
}

fs::path ConversionCache::path_for(std::span<const RepositoryFile> inputs) const {
  return folder_ / (version_prefix() + digest_of(inputs)) / name_;
}

bool ConversionCache::is_intact(const fs::path& path) const {
  if (!opens_as_gguf(path)) {
    return false;
  }
  const fs::path record = record_of(path);
  if (is_absent(record)) {
    return is_outdated(path);
  }
  std::error_code ignored;
  const bool changed = fs::last_write_time(path, ignored) > fs::last_write_time(record, ignored);
  return (scrutiny_ == Scrutiny::quick && !changed) ||
         hash_of(path) == as_text(Storage::map(record)->bytes());
}

}  // namespace kamerton::hub
