#include "engine/sampler.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "base/error.h"

namespace kamerton {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

constexpr int vocabulary = 200;

/// Expects these frequencies of tokens 0 to 3, whose probabilities are 0.1, 0.4, 0.2 and 0.3. The
/// other tokens have next to none.
void expect_frequencies(SamplingOptions options, const std::vector<double>& expected) {
  std::vector<float> logits(vocabulary, -60);
  std::vector<Candidate> candidates;
  for (const auto& [token, probability] : {std::pair{1, 0.4F}, {3, 0.3F}, {2, 0.2F}, {0, 0.1F}}) {
    logits[token] = 5 + std::log(probability);
    candidates.push_back({token, logits[token]});
  }
  options.seed = 1;
  Sampler sampler(options, vocabulary, 16);
  const Selection selection = sampler.selection({});
  candidates.resize(std::min(selection.candidates, 4));
  const Prediction prediction{candidates, 5,
                              std::span(logits).first(selection.logits_from ? vocabulary : 0)};

  constexpr int draws = 4000;
  std::vector<double> frequencies(4);
  for (int draw = 0; draw < draws; ++draw) {
    frequencies.at(sampler.sample(prediction)) += 1.0 / draws;
  }
  for (std::size_t token = 0; token < 4; ++token) {
    const double deviation = std::sqrt(expected[token] * (1 - expected[token]) / draws);
    EXPECT_NEAR(frequencies[token], expected[token], 4 * deviation + 1e-9) << "token " << token;
  }
}

/// Top-k values that take each way to the candidates, and keep all four tokens.
class WideTopK : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Sampler, WideTopK, testing::Values(40, 150, 0));

TEST_P(WideTopK, TemperatureReshapesTheDistribution) {
  expect_frequencies({.temperature = 1, .top_k = GetParam(), .top_p = 1, .min_p = 0},
                     {0.1, 0.4, 0.2, 0.3});
  expect_frequencies({.temperature = 0.5F, .top_k = GetParam(), .top_p = 1},
                     {1 / 30.0, 16 / 30.0, 4 / 30.0, 9 / 30.0});
  expect_frequencies({.temperature = 0, .top_k = GetParam()}, {0, 1, 0, 0});
}

TEST_P(WideTopK, TopPAndMinPCutBeforeTheTemperature) {
  const std::vector<double> best_two{0, 16 / 25.0, 0, 9 / 25.0};
  expect_frequencies({.temperature = 0.5F, .top_k = GetParam(), .top_p = 0.5F}, best_two);
  expect_frequencies({.temperature = 0.5F, .top_k = GetParam(), .min_p = 0.7F}, best_two);
  expect_frequencies({.top_k = GetParam(), .top_p = 0}, {0, 1, 0, 0});
}

TEST_P(WideTopK, TopPWeighsTokensThatMinPDrops) {
  expect_frequencies({.temperature = 1, .top_k = GetParam(), .top_p = 0.75F, .min_p = 0.3F},
                     {0, 4 / 9.0, 2 / 9.0, 3 / 9.0});
}

TEST(Sampler, TopPWeighsOnlyWhatTopKKeeps) {
  expect_frequencies({.temperature = 1, .top_k = 3, .top_p = 0.75F}, {0, 4 / 7.0, 0, 3 / 7.0});
}

TEST(Sampler, XtcActsWithItsProbability) {
  expect_frequencies(
      {.temperature = 1, .top_p = 1, .xtc_probability = 0.25F, .xtc_threshold = 0.15F},
      {0.075 + 0.25 / 3, 0.3, 0.15 + 0.5 / 3, 0.225});
}

TEST(Sampler, DrawsFromBeyondTheDevicesCandidates) {
  const std::vector<float> logits(vocabulary);
  std::vector<Candidate> candidates(max_candidates);
  for (Token token = 0; token < max_candidates; ++token) {
    candidates[token].token = token;
  }
  Sampler sampler({.seed = 1, .top_k = 0, .top_p = 1}, vocabulary, 16);
  sampler.selection({});
  std::vector<int> counts(vocabulary);
  for (int draw = 0; draw < 40 * vocabulary; ++draw) {
    ++counts.at(sampler.sample({candidates, std::log(float{vocabulary}), logits}));
  }
  EXPECT_THAT(counts, testing::Each(testing::AllOf(testing::Gt(14), testing::Lt(70))));
}

TEST(Candidates, RanksALargeRowAsAStableSortDoes) {
  constexpr int tokens = 100000;
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): it must repeat.
  Candidates candidates(tokens, tokens);
  for (const float floor : {-1000.0F, -2.0F}) {
    std::vector<float> logits(tokens);
    std::vector<Candidate> expected;
    for (Token token = 0; float& logit : logits) {
      // Half are whole numbers, so there are ties, and zeros of both signs.
      logit = std::normal_distribution<float>(0, 3)(random);
      logit = token % 50 == 0 ? -INFINITY : token % 2 == 0 ? std::round(logit) : logit;
      if (logit >= floor) {
        expected.push_back({token, logit});
      }
      ++token;
    }
    std::ranges::stable_sort(expected, std::greater(), &Candidate::logit);
    candidates.reset({std::span(expected).first(max_candidates), 0, logits});
    candidates.at(20000);
    candidates.drop_below(floor);
    candidates.scale(2);
    for (std::size_t rank = 0; const auto& [token, logit] : expected) {
      ASSERT_THAT(candidates.at(rank++), testing::Optional(FieldsAre(token, 2 * logit))) << rank;
    }
    EXPECT_FALSE(candidates.at(expected.size()));
  }
}

TEST(Sampler, AsksForNoMoreThanItNeeds) {
  const auto asked = [](const SamplingOptions& options) {
    const Selection selection = Sampler(options, vocabulary, 16).selection(std::vector{1, 2});
    return std::tuple(selection.candidates, selection.logits_from == 0,
                      selection.adjustments.size());
  };
  EXPECT_THAT(asked({}), FieldsAre(40, false, 0));
  EXPECT_THAT(asked({.temperature = 0, .top_k = 0}), FieldsAre(1, false, 0));
  EXPECT_THAT(asked({.top_k = max_candidates}), FieldsAre(max_candidates, false, 0));
  EXPECT_THAT(asked({.top_k = max_candidates + 1}), FieldsAre(max_candidates, true, 0));
  using enum SamplerKind;
  EXPECT_THAT(asked({.typical_p = 0.5F, .xtc_probability = 1, .dynatemp_range = 1}),
              FieldsAre(40, false, 0));
  EXPECT_THAT(asked({.order = {top_p, min_p, temperature, top_k}}), FieldsAre(40, false, 0));
  EXPECT_THAT(asked({.repeat_penalty = 2, .order = {temperature, penalties, top_k}}),
              FieldsAre(40, false, 2));
  EXPECT_THAT(asked({.repeat_penalty = 2, .order = {top_k, penalties}}), FieldsAre(40, false, 0));
  EXPECT_THAT(asked({.temperature = 0, .top_n_sigma = 1}), FieldsAre(1, false, 0));
  EXPECT_THAT(asked({.order = {temperature, top_p, top_k}}), FieldsAre(max_candidates, true, 0));
}

TEST(Sampler, GivesEachRecentOrBiasedTokenOneAdjustment) {
  Sampler sampler({.penalty_window = 4,
                   .repeat_penalty = 1.5F,
                   .presence_penalty = 0.25F,
                   .frequency_penalty = 2,
                   .biases = {{7, 1}, {4, -3}, {7, 1}}},
                  vocabulary, 16);
  const auto adjustments = sampler.selection(std::vector{9, 7, 3, 7}, std::vector{5}).adjustments;
  EXPECT_THAT(std::vector(adjustments.begin(), adjustments.end()),
              ElementsAre(FieldsAre(3, 0, 1.5F, 2.25F), FieldsAre(4, -3, 1, 0),
                          FieldsAre(5, 0, 1.5F, 2.25F), FieldsAre(7, 2, 1.5F, 4.25F)));
}

TEST(Sampler, RefusesBrokenLogitsAndUnknownTokens) {
  const std::vector<Candidate> candidates{{1, 2}};
  EXPECT_THROW(Sampler({}, vocabulary, 16).sample({candidates, std::nanf("")}), DeviceError);
  EXPECT_THROW(Sampler({.biases = {{vocabulary, 1}}}, vocabulary, 16), ArgumentError);
}

}  // namespace
}  // namespace kamerton
