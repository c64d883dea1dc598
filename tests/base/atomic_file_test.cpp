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

TEST(AtomicFile, LeavesALinkALink) {
  const test::TemporaryDirectory folder;
  fs::create_directory(folder.path() / "other");
  fs::create_symlink("../model", folder.path() / "other" / "step");
  fs::create_symlink("other/step", folder.path() / "link");
  for (const std::string text : {"where there was no file", "in place of that one"}) {
    write_atomically(folder.path() / "link", text);
    EXPECT_TRUE(fs::is_symlink(folder.path() / "link"));
    EXPECT_EQ(test::read_file(folder.path() / "model"), text);
  }
  fs::create_symlink("loop", folder.path() / "loop");
  EXPECT_THROW(write_atomically(folder.path() / "loop", ""), FileError);
}

TEST(AtomicFile, KeepsTheModeOfTheFileThatItReplaces) {
  const test::TemporaryDirectory folder;
  const fs::path path = folder.write("model", "old");
  for (const int mode : {0600, 0666, 0440}) {
    fs::permissions(path, static_cast<fs::perms>(mode));
    write_atomically(path, "new");
    EXPECT_EQ(fs::status(path).permissions(), static_cast<fs::perms>(mode));
  }
}

TEST(AtomicFile, NoOutputMayBeAnInputByAnyName) {
  const test::TemporaryDirectory folder;
  const std::array inputs{folder.write("first", ""), folder.write("second", "")};
  fs::create_symlink("second", folder.path() / "soft");
  fs::create_hard_link(inputs[1], folder.path() / "hard");
  for (const char* name : {"./second", "soft", "hard"}) {
    EXPECT_THAT([&] { require_not_input(folder.path() / name, inputs); },
                ThrowsMessage<ArgumentError>(HasSubstr("is the input " + inputs[1].string())));
  }
  EXPECT_NO_THROW(require_not_input(folder.write("third", ""), inputs));
  EXPECT_NO_THROW(require_not_input(folder.path() / "absent", inputs));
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
