#include "support/files.h"

#include <gtest/gtest.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <iterator>

#include "base/error.h"

namespace kamerton::test {
namespace {

void report_missing(const std::filesystem::path& folder) {
  const char* ci = secure_getenv("CI");
  if (ci != nullptr && std::string_view(ci) == "true") {
    FAIL() << "the public test data is missing from " << folder;
  }
  GTEST_SKIP() << "the public test data is not in " << folder;
}

}  // namespace

std::filesystem::path source_directory() {
  const char* folder = secure_getenv("KAMERTON_SOURCE_DIR");
  return folder != nullptr ? std::filesystem::path(folder) : std::filesystem::current_path();
}

std::optional<std::filesystem::path> shared_data(std::string_view relative) {
  const std::filesystem::path folder = source_directory().parent_path() / "shared" / "data";
  if (!std::filesystem::is_directory(folder)) {
    report_missing(folder);
    return std::nullopt;
  }
  return folder / relative;
}

std::string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw FileError("cannot read {}", path.string());
  }
  return {std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>()};
}

TemporaryDirectory::TemporaryDirectory() {
  std::string pattern = (std::filesystem::temp_directory_path() / "kamerton-XXXXXX").string();
  if (mkdtemp(pattern.data()) == nullptr) {
    throw FileError("cannot create {}: {}", pattern, system_message(errno));
  }
  path_ = pattern;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TemporaryDirectory::write(std::string_view name,
                                                std::string_view bytes) const {
  std::filesystem::path file = path_ / name;
  if (!(std::ofstream(file, std::ios::binary) << bytes << std::flush)) {
    throw FileError("cannot write {}", file.string());
  }
  return file;
}

}  // namespace kamerton::test
