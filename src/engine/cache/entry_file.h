#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/cache/prefix_tree.h"

/// The disk tier's files: FOLDER/KEY/ID.sealed, both numbers in hexadecimal, beside a `model.txt`
/// that says whose they are. A file is a header with the entry's label, the encrypted page or
/// snapshot, and a tag that covers both. Its time of change is its entry's time of use.
namespace kamerton {

struct EntryFile {
  std::filesystem::path path;
  std::uint64_t bytes = 0;
  std::int64_t used = 0;
  bool unencrypted = false;  ///< A `.kv` file from release 0.1, which is only ever deleted.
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
std::uint64_t write_entry(const std::filesystem::path& path, const EntryLabel& label,
                          const Key& key, std::span<const std::byte> payload);
/// Returns false if the file is gone.
bool set_time_of_use(const std::filesystem::path& path, std::int64_t used);

/// What a file claims to be, which only `read_entry` can confirm. Nothing if it is missing or of
/// another version. Both throw ResourceError if the process can open no more files.
std::optional<EntryLabel> read_label(const std::filesystem::path& path);
/// Returns false unless the file is whole, and was written with that label, key and length.
bool read_entry(const std::filesystem::path& path, const EntryLabel& label, const Key& key,
                std::span<std::byte> payload);

}  // namespace kamerton
