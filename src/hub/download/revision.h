#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kamerton::hub {

struct RepositoryFile {
  std::string path;
  /// Its SHA-256 if it is in Git LFS, and otherwise its Git object id. Empty if the hub withholds
  /// it.
  std::string hash;
  std::uint64_t size = 0;
};

/// A repository's files at one commit: all of them from the hub, or those that the cache has.
/// Every name in it is safe to make a path from.
struct Revision {
  std::string commit;
  std::vector<RepositoryFile> files;

  /// Null if there is no such file.
  [[nodiscard]] const RepositoryFile* find(std::string_view path) const {
    const auto found = std::ranges::find(files, path, &RepositoryFile::path);
    return found == files.end() ? nullptr : &*found;
  }
};

constexpr std::size_t git_hash_digits = 40;
constexpr std::size_t sha256_digits = 64;

constexpr bool is_hash(std::string_view text, std::size_t digits) {
  return text.size() == digits &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace kamerton::hub
