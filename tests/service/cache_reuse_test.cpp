// Which prefixes of a prompt are found in the cache.

#include <array>

#include "service/caching.h"
#include "service/prefill_plan.h"

namespace kamerton::test {
namespace {

using testing::ElementsAre;

constexpr std::array kind_names{"Attention", "Recurrent", "RecurrentWithSlots", "Windowed"};

INSTANTIATE_TEST_SUITE_P(Models, Caching,
                         testing::Values(Kind::attention, Kind::recurrent,
                                         Kind::recurrent_with_slots, Kind::windowed),
                         [](const auto& test) { return kind_names.at(test.index); });

TEST_P(Caching, ARepeatRunsOneToken) {
  for (const int length : {65, 128, 129, 700, 1024 - reply_tokens}) {
    const Tokens prompt = noise(length, length);
    EXPECT_LE(ask(prompt), 1);
    EXPECT_EQ(ask(prompt), length - 1);
    EXPECT_EQ(ask(prompt), length - 1);
  }
}

TEST_P(Caching, RepeatsTakeNoMorePages) {
  ask(noise(300, 1));
  const int pages = service_->counters().cached_pages;
  ask(noise(300, 1));
  EXPECT_EQ(service_->counters().cached_pages, pages);
}

TEST_P(Caching, ARequestCanDoWithout) {
  const ReplyOptions without{.max_tokens = 2, .use_cache = false};
  ask(noise(300, 1), without);
  EXPECT_EQ(ask(noise(300, 1)), 0);
  EXPECT_EQ(ask(noise(300, 1), without), 0);
}

TEST_P(Caching, PromptsThatDifferNearTheEndShareTheRestAcrossARestart) {
  use_disk();
  const Tokens start = noise(700, 1);
  const auto least = recurrent() ? 700 - page_tokens : 700;
  ask(start + Tokens(20, 'x'));
  EXPECT_GE(ask(start + Tokens(20, 'y')), least);
  this->start();
  // On disk, a match ends where an entry does.
  EXPECT_GE(ask(start + Tokens(20, 'z')), 700 - page_tokens);
  EXPECT_EQ(ask(start + Tokens(20, 'x')), 719);
}

TEST_P(Caching, AnAgentKeepsItsHistoryAcrossTitlesAndBillingHeaders) {
  Conversation chat{.messages = {{.role = Role::system}, {.content = "task"}}};
  int history = 0;
  for (int turn = 0; turn < 5; ++turn) {
    chat.messages[0].content =
        "x-anthropic-billing-header: cch=" + std::to_string(turn) + ";\n" + std::string(500, 's');
    EXPECT_GE(ask(chat), history);
    // The template's opening of a reply is not part of the history.
    history = static_cast<int>(service_->encode(chat).size() - std::string_view("reply:").size());
    ask(say("a title" + std::string(100, static_cast<char>('a' + turn))));
    chat.messages.push_back({.role = Role::assistant, .content = std::string(30, 'a')});
    chat.messages.push_back({.role = Role::tool, .content = std::string(50, 't')});
  }
}

TEST_P(Caching, ScopesShareOnlyWhatIsOpenToAllInEveryTier) {
  use_disk();
  const Tokens common = noise(300, 1);
  const Tokens secret = common + noise(200, 2);
  const auto as = [&](const CacheScope& scope, const Tokens& prompt) {
    return ask(prompt, {.max_tokens = 1, .cache_scope = scope});
  };
  as({.shared = true}, common);
  EXPECT_EQ(as({"a"}, secret), 300);
  EXPECT_EQ(as({"b"}, secret), 300);
  EXPECT_EQ(as({"a", "salt"}, secret), 300);
  EXPECT_EQ(as({"as", "alt"}, secret), 300);
  EXPECT_EQ(as({"a"}, secret), 499);
  start();
  EXPECT_EQ(as({"c"}, secret), 300);
  EXPECT_EQ(as({"a"}, secret), 499);
  EXPECT_EQ(as({.shared = true}, secret), 300);
}

TEST_P(Caching, SnapshotsWithSlotsDoNotCutAPromptIntoSteps) {
  engine_options_.step_rows = 512;
  start();
  const auto chat = [](char last) {
    return Conversation{.messages = {{.content = std::string(100, 'a')},
                                     {.content = std::string(30, 'b')},
                                     {.content = std::string(30, last)}}};
  };
  ask(chat('c'), {.max_tokens = 1});
  EXPECT_EQ(steps_, GetParam() == Kind::recurrent ? 5 : 2);
  EXPECT_EQ(ask(chat('d')), 132);
}

/// Here the windowed group has far fewer pages than the full one.
TEST_P(Caching, ALongChatResumesAtItsTurnsFromEveryTier) {
  capacity_ = {.context = 8192, .sequences = 1, .pages = 130};
  use_disk();
  const auto turn = [](int tokens, unsigned seed) {
    return noise(tokens, seed) + Tokens{TinyModel::end};
  };
  const Tokens system = turn(1000, 1);
  const Tokens chat = system + turn(2500, 2) + turn(1500, 3);
  ask(chat + noise(300, 4), {.max_tokens = 400});
  for (const int round : {0, 1, 2}) {
    EXPECT_EQ(ask(chat + noise(300, 4)), std::ssize(chat) + 299) << round;
    EXPECT_GT(ask(chat + noise(50, 5 + round)), std::ssize(chat) - page_tokens) << round;
    EXPECT_GT(ask(system + noise(50, 8 + round)), std::ssize(system) - page_tokens) << round;
    if (round == 0) {
      ask(noise(8100, 11));
    } else {
      start();
    }
  }
}

TEST(SnapshotPositions, AreAtBoundariesIntervalsTheDivergenceAndTheEnd) {
  Tokens prompt(5000, 'a');
  for (const int boundary : {300, 900, 1000, 4000, 4500, 4995}) {
    prompt[boundary - 1] = TinyModel::end;
  }
  const Tokens ends{TinyModel::end};
  EXPECT_THAT(snapshot_positions(prompt, ends, {}),
              ElementsAre(300, 2048, 4000, 4500, 4935, 4995, 4999));
  EXPECT_THAT(snapshot_positions(prompt, ends, {.shared = 4300, .restored = 4000}),
              ElementsAre(4300, 4500, 4935, 4995, 4999));
  EXPECT_THAT(snapshot_positions(prompt, ends, {.shared = 4999, .restored = 4999}), ElementsAre());
}

}  // namespace
}  // namespace kamerton::test
