#include "formats/gguf/metadata.h"

#include <gmock/gmock.h>

#include "base/error.h"

namespace kamerton {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Metadata, ReadsANumberAsAnyTypeThatHoldsIt) {
  Metadata metadata;
  metadata.set("count", std::uint64_t{300});
  metadata.set_array("signed", std::vector<std::int32_t>{-1, 2});
  EXPECT_EQ(metadata.get<std::int32_t>("count"), 300);
  EXPECT_EQ(metadata.get<float>("count"), 300.0F);
  EXPECT_THAT(metadata.get_array<std::int64_t>("signed"), ElementsAre(-1, 2));
  EXPECT_EQ(metadata.get<std::int32_t>("absent", 7), 7);
}

TEST(Metadata, NamesTheFileKeyAndValueOfAMismatch) {
  Metadata metadata("m.gguf");
  metadata.set("count", std::int32_t{-3});
  metadata.set("name", "two\nlines");
  EXPECT_THAT([&] { return metadata.get<std::uint32_t>("count"); },
              ThrowsMessage<FileError>(HasSubstr("m.gguf: key count holds -3 (int32)")));
  EXPECT_THAT([&] { return metadata.get<float>("name"); },
              ThrowsMessage<FileError>(HasSubstr(R"("two\nlines")")));
  EXPECT_THAT([&] { return metadata.get_array<std::int32_t>("count"); },
              ThrowsMessage<FileError>(HasSubstr("an array is needed")));
  EXPECT_THAT([&] { return metadata.get<bool>("absent"); },
              ThrowsMessage<FileError>(HasSubstr("m.gguf lacks the key absent")));
}

TEST(Metadata, KeepsItsOrderThroughReplacingAndErasing) {
  Metadata metadata;
  for (const char* key : {"c", "a", "b"}) {
    metadata.set(key, key);
  }
  metadata.set("a", true);
  metadata.erase("c");
  ASSERT_EQ(metadata.entries().size(), 2U);
  EXPECT_EQ(metadata.entries()[0].key, "a");
  EXPECT_TRUE(metadata.get<bool>("a"));
  EXPECT_EQ(metadata.get<std::string>("b"), "b");
}

}  // namespace
}  // namespace kamerton
