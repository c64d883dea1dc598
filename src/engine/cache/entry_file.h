#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/cache/prefix_tree.h"

/// The disk tier's files: FOLDER/KEY/ID.kv, both numbers in hexadecimal, beside a `model.txt` that
/// says whose they are. A file is a checksummed header and a checksummed page or snapshot. Its time
/// of change is its entry's time of use.
namespace kamerton {

struct EntryFile {
  std::filesystem::path path;
  std::uint64_t bytes = 0;
  std::int64_t used = 0;
};

/// What the disk tier holds under one key.
struct CachedModel {
  std::filesystem::path folder;
  std::string description;
  std::vector<EntryFile> files;
};

/// Creates FOLDER/KEY, which it returns, for this user alone. Throws FileError or ResourceError.
std::filesystem::path open_model_folder(const std::filesystem::path& folder, std::uint64_t key,
                                        const std::string& description);
std::filesystem::path entry_path(const std::filesystem::path& model_folder, EntryId id);

/// Only files with the names that the disk tier gives, so that nothing else is ever deleted.
std::vector<EntryFile> list_entry_files(const std::filesystem::path& model_folder);
std::vector<CachedModel> list_cached_models(const std::filesystem::path& folder);
/// Throws FileError.
void remove_cached_model(const CachedModel& model);

/// Returns the file's size. Throws FileError or ResourceError.
std::uint64_t write_entry(const std::filesystem::path& path, std::uint64_t key,
                          const EntryLabel& label, std::span<const std::byte> payload);
/// Returns false if the file is gone.
bool set_time_of_use(const std::filesystem::path& path, std::int64_t used);

/// Nothing if the file is missing, damaged, or of another version or key. It fills and checks
/// `payload` too, if that is given.
std::optional<EntryLabel> read_entry(const std::filesystem::path& path, std::uint64_t key,
                                     std::optional<std::span<std::byte>> payload = std::nullopt);

}  // namespace kamerton
