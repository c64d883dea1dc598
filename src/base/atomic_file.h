#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

#include "base/descriptor.h"

namespace kamerton {

/// A file that appears under its name whole or not at all. It takes the mode of a file that it
/// replaces, and a symbolic link stays a link: the file that it points to is replaced. Until
/// `commit` it has no name where the file system allows that, so even a killed process leaves
/// nothing behind. Throws ResourceError for a full disk, and otherwise FileError.
class AtomicFile {
 public:
  /// Fails at once if the disk has no room for `expected_bytes`.
  AtomicFile(std::filesystem::path path, std::uint64_t expected_bytes);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  /// Flushes the file to the disk and gives it its name.
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path target_;  ///< Where the links from `path_` end.
  std::filesystem::path temporary_path_;
  Descriptor file_;
  bool has_temporary_name_ = false;
};

void write_atomically(const std::filesystem::path& path, std::string_view text);

/// Throws ArgumentError if writing `output` would replace one of `inputs`, by whatever name or
/// link. The input "-" is stdin, which may be a redirected file.
void require_not_input(const std::filesystem::path& output,
                       std::span<const std::filesystem::path> inputs);

/// Creates a folder and its parents, unless they exist.
void create_folders(const std::filesystem::path& folder);

/// Throws ResourceError if the disk that holds `file`, which is `path`, has less than `bytes` free.
void require_disk_space(const Descriptor& file, const std::filesystem::path& path,
                        std::uint64_t bytes);

/// Writes all of `bytes` to `file`, which is `path`.
void write_all(const Descriptor& file, const std::filesystem::path& path,
               std::span<const std::byte> bytes);

/// Throws the error that explains an `errno` value met while writing `path`.
[[noreturn]] void throw_write_error(const std::filesystem::path& path, int error_number);

}  // namespace kamerton
