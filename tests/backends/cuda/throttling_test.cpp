#include <gmock/gmock.h>

#include <map>

#include "backends/cuda/throttling/instructions.h"
#include "base/error.h"

namespace kamerton::cuda {
namespace {

using enum Instruction;

/// Owners' reports. Where one says only that tensor cores are slow, 8 is the mildest throttling.
Slowdowns card(const std::map<Instruction, double>& slow) {
  Slowdowns slowdowns;
  slowdowns.factors.fill(1);
  for (const auto& [instruction, factor] : slow) {
    slowdowns[instruction] = factor;
  }
  return slowdowns;
}

std::string replacements(const std::map<Instruction, double>& slow, std::string_view mode = "") {
  return choose_instructions(card(slow), mode).list_replacements();
}

TEST(Throttling, AHealthyCardKeepsEverything) {
  EXPECT_TRUE(choose_instructions(card({})).complete());
  EXPECT_TRUE(choose_instructions(card({{fma, 2}, {dp4a, 2}, {f16_mma, 0.1}})).complete());
}

TEST(Throttling, Cmp40Hx) {
  EXPECT_EQ(replacements({{dp4a, 33}, {dp2a, 33}, {int8_mma, 63}, {f16_mma, 63}}),
            "multiply-add for dp4a, no int8 mma, half2 for f16 mma");
}

TEST(Throttling, Cmp50HxKeepsItsInt8TensorCores) {
  for (const double factor : {8, 28}) {
    EXPECT_EQ(replacements({{fma, 32}, {dp4a, factor}, {dp2a, factor}, {f16_mma, 8}}),
              "no FMA, multiply-add for dp4a, half2 for f16 mma");
  }
  EXPECT_EQ(replacements({{fma, 32}, {dp4a, 8}, {f16_mma, 8}}),
            "no FMA, dp2a for dp4a, half2 for f16 mma");
}

TEST(Throttling, Cmp90HxKeepsFmaSinceAllItsFloatsAreSlow) {
  EXPECT_EQ(
      replacements({{fma, 13}, {multiply_then_add, 13}, {dp4a, 25}, {int8_mma, 8}, {f16_mma, 8}}),
      "dp2a for dp4a, no int8 mma, half2 for f16 mma");
}

TEST(Throttling, Cmp170Hx) {
  const std::map<Instruction, double> slow{{fma, 28}, {dp4a, 25}, {int8_mma, 32}, {f16_mma, 32}};
  EXPECT_EQ(replacements(slow), "no FMA, dp2a for dp4a, no int8 mma, half2 for f16 mma");
  EXPECT_EQ(card(slow).list_throttled(), "FMA 28x, dp4a 25x, int8 mma 32x, f16 mma 32x");
}

TEST(Throttling, AGtx16OnAnOldDriverKeepsTheUsualKernels) {
  const Slowdowns gtx16 = card({{int8_mma, 8}, {f16_mma, 8}});  // It has no tensor cores.
  const auto complete = [&](CudaVersions versions, std::string_view mode = "") {
    return choose_instructions(gtx16, mode, versions.can_replace()).complete();
  };
  EXPECT_TRUE(complete({.driver = 12020, .toolkit = 12000}));
  EXPECT_TRUE(complete({.driver = 12040, .toolkit = 12080}));
  EXPECT_FALSE(complete({.driver = 12030, .toolkit = 12000}));
  EXPECT_FALSE(complete({.driver = 13000, .toolkit = 13000}));
  // What the user forces is refused at its first launch, and not dropped.
  EXPECT_FALSE(complete({.driver = 12020, .toolkit = 12000}, "1"));
}

TEST(Throttling, TheEnvironmentOverridesTheProbes) {
  EXPECT_EQ(replacements({{fma, 32}}, "0"), "");
  EXPECT_EQ(replacements({}, "1"), "no FMA, multiply-add for dp4a, half2 for f16 mma");
  EXPECT_THROW(replacements({}, "yes"), ArgumentError);
}

}  // namespace
}  // namespace kamerton::cuda
