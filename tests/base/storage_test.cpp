#include "base/storage.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "support/files.h"

namespace kamerton {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Storage, ReleasedBytesStayReadable) {
  const test::TemporaryDirectory folder;
  const auto storage = Storage::map(folder.write("data", std::string(20000, 'x')));
  storage->release(storage->bytes().subspan(5000, 10000));
  ASSERT_EQ(storage->bytes().size(), 20000U);
  EXPECT_EQ(storage->bytes()[9000], std::byte{'x'});
}

TEST(Storage, MapsAnEmptyFile) {
  const test::TemporaryDirectory folder;
  EXPECT_TRUE(Storage::map(folder.write("empty", ""))->bytes().empty());
}

TEST(Storage, NamesWhyAPathCannotBeMapped) {
  const test::TemporaryDirectory folder;
  EXPECT_THAT([&] { Storage::map(folder.path() / "absent"); },
              ThrowsMessage<FileError>(HasSubstr("absent: No such file")));
  EXPECT_THAT([&] { Storage::map(folder.path()); },
              ThrowsMessage<FileError>(HasSubstr("is a folder")));
}

}  // namespace
}  // namespace kamerton
