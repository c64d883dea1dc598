// A cached prompt gives the bits that it gave when it was computed.

#include <algorithm>
#include <filesystem>

#include "service/caching.h"

namespace kamerton::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

/// The CPU's kernels for one row and for many round differently.
void expect_exact_repeats(int window_tokens) {
  const TinyModel file;
  Model model = file.build();
  add_window(model.program, window_tokens);
  const Tokenizer tokenizer(file.metadata);
  const TemporaryDirectory directory;
  DeviceRegistry registry;
  std::vector<std::vector<float>> runs;
  std::vector<int> cached;
  for (const fs::path& folder : {fs::path(), directory.path(), directory.path()}) {
    Engine engine(model, place(model.program, registry, {.devices = {"CPU"}, .step_rows = 100},
                               {.context = 384, .adjustments = 1}));
    Service service(engine, tokenizer, std::nullopt,
                    {.cache_folder = folder, .cache_secret = directory.path() / "secret"});
    service.warm_up();
    for (int round = 0; round < 3; ++round) {
      if (round == 2) {
        service.warm_prompt(Tokens(380, '!'));
      }
      const Reply reply = answer(service, {noise(300, 1),
                                           {.sampling = {.temperature = 0},
                                            .max_tokens = 8,
                                            .ignore_end = true,
                                            .probabilities = 0}});
      std::ranges::transform(reply.chosen, std::back_inserter(runs.emplace_back()),
                             &TokenProbability::log_probability);
      cached.push_back(reply.cached());
    }
    service.drain();
    service.run();
  }
  EXPECT_THAT(cached, ElementsAre(0, 299, 299, 0, 299, 299, 299, 299, 299));
  EXPECT_EQ(runs.front().size(), 8);
  EXPECT_THAT(runs, testing::Each(runs.front()));
}

TEST(ExactRepeat, GivesTheSameProbabilitiesColdAndFromEveryTier) {
  expect_exact_repeats(0);
}

TEST(ExactRepeat, HoldsWithAWindow) {
  expect_exact_repeats(40);
}

}  // namespace
}  // namespace kamerton::test
