#include "backends/gpu/oneapi_selector.h"

#include <gmock/gmock.h>

#include "base/error.h"

namespace kamerton::gpu {
namespace {

/// What is left of two GPUs and a CPU behind OpenCL, and of two GPUs behind Level Zero.
std::string admitted(std::string_view text) {
  std::string left;
  for (const auto& [api, count] : {std::pair("opencl", 3), std::pair("level_zero", 2)}) {
    const OneApiSelector selector(text, api);
    for (int index = 0; selector.admits_any() && index < count; ++index) {
      if (selector.admits(index, index < 2)) {
        left += fmt::format("{}{}{}", left.empty() ? "" : " ", api[0], index);
      }
    }
  }
  return left;
}

TEST(OneApiSelector, AcceptsAndDiscards) {
  EXPECT_EQ(admitted(""), "o0 o1 o2 l0 l1");
  EXPECT_EQ(admitted("level_zero:gpu"), "l0 l1");
  EXPECT_EQ(admitted("OpenCL:GPU"), "o0 o1");
  EXPECT_EQ(admitted("*:cpu"), "o2");
  EXPECT_EQ(admitted("opencl:0,2;level_zero:1"), "o0 o2 l1");
  EXPECT_EQ(admitted("opencl:*;!opencl:0"), "o1 o2");
  EXPECT_EQ(admitted("!level_zero:*"), "o0 o1 o2");
  EXPECT_EQ(admitted("*:gpu;!*:1"), "o0 l0");
  EXPECT_EQ(admitted("cuda:*"), "");
}

TEST(OneApiSelector, SparesADriverThatItLeavesNothingOf) {
  EXPECT_FALSE(OneApiSelector("opencl:gpu", "level_zero").admits_any());
  EXPECT_FALSE(OneApiSelector("!level_zero:*", "level_zero").admits_any());
}

TEST(OneApiSelector, NamesWhatItCannotRead) {
  for (const auto& [text, part] :
       {std::pair("gpu", "gpu"), std::pair("opencl:", "opencl:"),
        std::pair("opencl:0;levelzero:0", "levelzero:0"), std::pair("level_zero:0.1", "0.1"),
        std::pair("cuda:gpus", "gpus")}) {
    EXPECT_THAT([text = text] { admitted(text); },
                testing::ThrowsMessage<ArgumentError>(
                    testing::HasSubstr(fmt::format("in which '{}'", part))));
  }
}

}  // namespace
}  // namespace kamerton::gpu
