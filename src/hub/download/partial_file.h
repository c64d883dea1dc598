#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "base/descriptor.h"
#include "hub/download/digest.h"
#include "hub/download/revision.h"

namespace kamerton::hub {

/// A download in progress. It survives the process, so that another can resume it, and is hashed as
/// it grows. The caller holds the file's lock.
class PartialFile {
 public:
  /// Takes up what an earlier attempt left.
  PartialFile(std::filesystem::path path, const RepositoryFile& wanted);
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;
  /// Removes the file if it is empty.
  ~PartialFile();

  [[nodiscard]] std::uint64_t size() const { return size_; }
  /// Throws ResourceError if the disk cannot take the rest.
  void require_room() const;
  void append(std::string_view bytes);
  void restart();

  /// If the bytes have the wanted hash, moves them to `target`. If not, drops them.
  [[nodiscard]] bool finish(const std::filesystem::path& target);

 private:
  std::filesystem::path path_;
  const RepositoryFile& wanted_;
  Descriptor file_;
  Digest digest_;
  std::uint64_t size_ = 0;
};

}  // namespace kamerton::hub
