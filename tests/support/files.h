#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace kamerton::test {

/// The checkout: $KAMERTON_SOURCE_DIR, which CTest sets, or else the working directory.
std::filesystem::path source_directory();

/// A path under the public test data, ../shared/data. Where that folder is absent this marks the
/// running test as skipped (as failed with CI=true) and returns nothing; the test then returns.
std::optional<std::filesystem::path> shared_data(std::string_view relative);

std::string read_file(const std::filesystem::path& path);

/// A fresh folder that is removed with its contents.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Writes a file in the folder and returns its path.
  [[nodiscard]] std::filesystem::path write(std::string_view name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

}  // namespace kamerton::test
