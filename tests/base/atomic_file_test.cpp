#include "base/atomic_file.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "support/files.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::ptrdiff_t count_entries(const fs::path& folder) {
  return std::distance(fs::directory_iterator(folder), {});
}

TEST(AtomicFile, ReplacesTheOldFileOnlyOnCommit) {
  const test::TemporaryDirectory folder;
  const fs::path path = folder.write("model", "old");
  AtomicFile file(path, 2);
  file.write(std::array{std::byte{'h'}, std::byte{'i'}});
  EXPECT_EQ(test::read_file(path), "old");
  file.commit();
  EXPECT_EQ(test::read_file(path), "hi");
  EXPECT_EQ(count_entries(folder.path()), 1);
}

TEST(AtomicFile, LeavesNothingWithoutACommit) {
  const test::TemporaryDirectory folder;
  AtomicFile(folder.path() / "model", 1).write(std::array{std::byte{1}});
  EXPECT_EQ(count_entries(folder.path()), 0);
}

TEST(AtomicFile, ReplacesALinkAndNotWhatItPointsTo) {
  const test::TemporaryDirectory folder;
  const fs::path blob = folder.write("blob", "shared");
  fs::create_symlink(blob, folder.path() / "link");
  write_atomically(folder.path() / "link", "mine");
  EXPECT_EQ(test::read_file(blob), "shared");
  EXPECT_EQ(test::read_file(folder.path() / "link"), "mine");
}

TEST(AtomicFile, RefusesWhatTheDiskCannotHold) {
  const test::TemporaryDirectory folder;
  EXPECT_THAT([&] { AtomicFile(folder.path() / "model", std::uint64_t{1} << 62U); },
              ThrowsMessage<ResourceError>(HasSubstr("free some space")));
  EXPECT_EQ(count_entries(folder.path()), 0);
}

TEST(AtomicFile, NamesWhyAPathCannotBeWritten) {
  const test::TemporaryDirectory folder;
  EXPECT_THAT([&] { write_atomically(folder.path() / "absent" / "model", ""); },
              ThrowsMessage<FileError>(HasSubstr("absent/model: No such file")));
  EXPECT_THAT([&] { write_atomically(folder.path(), ""); },
              ThrowsMessage<FileError>(HasSubstr("not a regular file")));
}

}  // namespace
}  // namespace kamerton
