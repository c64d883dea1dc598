#include "base/utf8.h"

#include <gtest/gtest.h>

#include <array>

namespace kamerton {
namespace {

struct Example {
  std::string_view bytes;
  std::string_view text;
};

// The ill-formed rows are tables 3-8 to 3-11 of the Unicode standard.
constexpr std::array<Example, 9> examples{{
    {"", ""},
    {"aé€😀\U0010FFFF", "aé€😀\U0010FFFF"},
    {"\xC0\xAF\xE0\x80\xBF\xF0\x81\x82\x41", "��������A"},
    {"\xED\xA0\x80\xED\xBF\xBF\xED\xAF\x41", "��������A"},
    {"\xF4\x91\x92\x93\xFF\x41\x80\xBF\x42", "�����A��B"},
    {"\xE1\x80\xE2\xF0\x91\x92\xF1\xBF\x41", "����A"},
    {"é\xF0\x9F\x98", "é�"},
    {"\xF0\x9F😀", "�😀"},
    {"\xC3", "�"},
}};

TEST(Utf8, RepairsAsUnicodeRecommends) {
  for (const Example& example : examples) {
    EXPECT_EQ(repair_utf8(example.bytes), example.text);
  }
}

TEST(Utf8, StreamedTextIsTheSameForEverySetOfCuts) {
  Utf8Decoder decoder;
  for (const auto& [bytes, expected] : examples) {
    for (unsigned cuts = 0; cuts < 1U << bytes.size(); ++cuts) {
      std::string text;
      std::size_t begin = 0;
      for (std::size_t end = 0; end <= bytes.size(); ++end) {
        if (end == bytes.size() || (cuts >> end & 1U) != 0) {
          decoder.push(bytes.substr(begin, end - begin), text);
          ASSERT_EQ(valid_utf8_length(text), text.size());
          begin = end;
        }
      }
      decoder.finish(text);
      ASSERT_EQ(text, expected) << "cuts " << cuts;
    }
  }
}

TEST(Utf8, HoldsBackOnlyWhatCanStillBecomeALetter) {
  Utf8Decoder decoder;
  std::string text;
  decoder.push("a\xE2\x82", text);
  EXPECT_EQ(text, "a");
  decoder.push("\xAC\xFF", text);
  EXPECT_EQ(text, "a€�");
}

}  // namespace
}  // namespace kamerton
