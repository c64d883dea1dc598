#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

namespace kamerton {

/// Read-only bytes that tensors point into: a mapped file, or memory of its own.
class Storage {
 public:
  /// Maps a regular file. Throws FileError.
  static std::shared_ptr<const Storage> map(const std::filesystem::path& path);
  static std::shared_ptr<const Storage> adopt(std::vector<std::byte> bytes);

  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }

  /// Takes a part that has been copied elsewhere out of resident memory. It stays readable: a
  /// mapped file is paged in again.
  void release(std::span<const std::byte> part) const;
  /// Has the system start to read a part of a mapped file.
  void read_ahead(std::span<const std::byte> part) const;
  /// Stops it from reading more of that part than is touched.
  void expect_random_reads(std::span<const std::byte> part) const;

 private:
  Storage() = default;

  void advise(std::span<const std::byte> part, int advice) const;

  std::vector<std::byte> owned_;
  std::span<const std::byte> bytes_;
  bool mapped_ = false;
};

}  // namespace kamerton
