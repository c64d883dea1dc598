// The fuzzing targets without libFuzzer: on their seeds, on seeded mutations of those, and on the
// inputs in faults/NAME, each of which once broke its target.

#include <gmock/gmock.h>

#include <random>

#include "base/log.h"
#include "fuzz/target.h"
#include "support/files.h"

namespace kamerton::fuzz {
namespace {

constexpr int mutations = 150;

std::string mutate(const Inputs& seeds, std::mt19937& random) {
  const auto below = [&](std::size_t count) { return random() % count; };
  std::string input = seeds[below(seeds.size())];
  for (std::size_t edits = 1 + below(2); edits > 0 && !input.empty(); --edits) {
    const std::size_t at = below(input.size());
    const std::size_t length = 1 + below(16);
    const std::string& donor = seeds[below(seeds.size())];
    const std::string piece = donor.substr(below(donor.size() + 1), length);
    switch (below(6)) {
      case 0:
        input[at] = static_cast<char>(random());
        break;
      case 1:
        input[at] = static_cast<char>(input[at] + 1);
        break;
      case 2:
        input.erase(at, length);
        break;
      case 3:
        input.insert(at, piece);
        break;
      case 4:
        input.replace(at, piece.size(), piece);
        break;
      default:
        input.resize(at);
    }
  }
  return input;
}

class Parser : public testing::TestWithParam<const Target*> {
 protected:
  Parser() { log::set_level(log::Level::off); }

  static bool check(const std::string& input) {
    bool taken = false;
    EXPECT_NO_THROW(taken = GetParam()->check(input)) << testing::PrintToString(input);
    return taken;
  }
};

INSTANTIATE_TEST_SUITE_P(Every, Parser, testing::ValuesIn(targets().begin(), targets().end()),
                         [](const auto& each) { return std::string(each.param->name); });

TEST_P(Parser, KeepsItsProperties) {
  const Inputs seeds = GetParam()->seeds();
  ASSERT_FALSE(seeds.empty());
  for (const std::string& seed : seeds) {
    EXPECT_TRUE(check(seed)) << "a seed is refused: " << testing::PrintToString(seed);
  }

  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (int count = 0; count < mutations; ++count) {
    check(mutate(seeds, random));
  }

  const auto faults = test::source_directory() / "tests/fuzz/faults" / GetParam()->name;
  if (std::filesystem::exists(faults)) {
    for (const auto& file : std::filesystem::directory_iterator(faults)) {
      SCOPED_TRACE(file.path().string());
      check(test::read_file(file.path()));
    }
  }
}

}  // namespace
}  // namespace kamerton::fuzz
