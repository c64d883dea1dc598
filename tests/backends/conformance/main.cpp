// Holds the CPU and every GPU to the reference, with their defaults and then with each other
// candidate of each choice. It needs no files. --gtest_filter selects cases, and the environment
// selects variants:
//
//   KAMERTON_TEST_DEVICE=CUDA0       this device alone; fails if it is absent
//   KAMERTON_TEST_PICKS=a=x,b=y      these picks in every variant
//   KAMERTON_TEST_DEFAULTS_ONLY=1    one variant per device
//   KAMERTON_TEST_SMALL=1            small shapes, for emulators and sanitizers

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "backends/conformance/suite.h"
#include "backends/registry/registry.h"

namespace kamerton::conformance {
namespace {

std::string variable(const char* name) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing changes the environment.
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool is_on(const char* name) {
  return !variable(name).empty() && variable(name) != "0";
}

std::vector<const Device*> chosen_devices(DeviceRegistry& registry) {
  if (const std::string name = variable("KAMERTON_TEST_DEVICE"); !name.empty()) {
    return {&registry.find(name)};
  }
  for (const auto& [module, reason] : registry.failures()) {
    fmt::print("not testing {}: {}\n", module, reason);
  }
  return registry.usual();
}

std::vector<Variant> chosen_variants(DeviceRegistry& registry) {
  Picks forced;
  std::istringstream assignments(variable("KAMERTON_TEST_PICKS"));
  for (std::string assignment; std::getline(assignments, assignment, ',');) {
    forced.parse(assignment);
  }
  Picks::Map unknown = forced.all();
  std::vector<Variant> variants;
  for (const Device* device : chosen_devices(registry)) {
    variants.push_back({device, forced, device->info().name});
    for (const Choice& choice : device->choices()) {
      const std::string usual = forced.get(choice);
      unknown.erase(choice.name);
      if (forced.all().contains(choice.name) || is_on("KAMERTON_TEST_DEFAULTS_ONLY")) {
        continue;
      }
      for (const std::string& candidate : choice.candidates) {
        if (candidate != usual) {
          variants.push_back({device, forced, choice.name + "=" + candidate});
          variants.back().picks.set(choice.name, candidate);
        }
      }
    }
  }
  if (!unknown.empty()) {
    throw ArgumentError("no device under test has a choice named {}", unknown.begin()->first);
  }
  return variants;
}

class CaseTest : public testing::Test {
 public:
  CaseTest(const Case& test_case, std::span<const Variant> variants)
      : case_(test_case), variants_(variants) {}

  /// Fails with one line: the first few variants that are wrong, and the first one's fault.
  void TestBody() override {
    constexpr int most_named = 3;
    const Check check = case_.prepare();
    int failures = 0;
    std::string labels;
    std::string first_fault;
    for (const Variant& variant : variants_) {
      try {
        check(variant);
      } catch (const std::exception& error) {
        first_fault = failures == 0 ? error.what() : first_fault;
        labels += ++failures <= most_named ? " " + variant.label : "";
      }
    }
    if (failures > 0) {
      ADD_FAILURE() << fmt::format("[{}/{}{}] {}", failures, variants_.size(), labels, first_fault);
    }
  }

 private:
  const Case& case_;
  std::span<const Variant> variants_;
};

/// Prints a line per failed case and a summary, so that a whole run fits on a screen or two.
class TersePrinter : public testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& test) override {
    const testing::TestResult& result = *test.result();
    for (int index = 0; result.Failed() && index < result.total_part_count(); ++index) {
      const std::string_view message = result.GetTestPartResult(index).message();
      fmt::print("FAIL {}.{} {:.220}\n", test.test_suite_name(), test.name(),
                 message.substr(message.find('\n') + 1));
    }
    // A later case may crash.
    std::fflush(stdout);
  }

  void OnTestSuiteEnd(const testing::TestSuite& suite) override {
    fmt::print("{}: {} of {} passed in {} ms\n", suite.name(), suite.successful_test_count(),
               suite.test_to_run_count(), suite.elapsed_time());
  }

  void OnTestProgramEnd(const testing::UnitTest& tests) override {
    fmt::print("{}: {} of {} cases passed in {} ms\n", tests.Passed() ? "PASSED" : "FAILED",
               tests.successful_test_count(), tests.test_to_run_count(), tests.elapsed_time());
  }
};

int run_suite() {
  DeviceRegistry registry;
  const std::vector<Variant> variants = chosen_variants(registry);
  const std::vector<Case> cases =
      all_cases(is_on("KAMERTON_TEST_SMALL") ? Size::small : Size::full);
  fmt::print("{} variants:", variants.size());
  for (const Variant& variant : variants) {
    fmt::print(" {}", variant.label);
  }
  fmt::print("\n");
  for (const Case& test_case : cases) {
    testing::RegisterTest(test_case.group.c_str(), test_case.name.c_str(), nullptr, nullptr,
                          __FILE__, __LINE__, [&] { return new CaseTest(test_case, variants); });
  }
  testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  const std::unique_ptr<testing::TestEventListener> usual_printer(
      tests.listeners().Release(tests.listeners().default_result_printer()));
  tests.listeners().Append(new TersePrinter);
  const int status = RUN_ALL_TESTS();
  if (tests.test_to_run_count() == 0) {
    throw ArgumentError("no case matches the filter; --gtest_list_tests names them");
  }
  return status;
}

}  // namespace
}  // namespace kamerton::conformance

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  try {
    return kamerton::conformance::run_suite();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "FAILED: %s\n", error.what());
    return EXIT_FAILURE;
  }
}
