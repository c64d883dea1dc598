// How requests share steps and pages.

#include <array>
#include <chrono>
#include <future>
#include <random>
#include <thread>

#include "service/caching.h"
#include "service/prompt_pacer.h"

namespace kamerton::test {
namespace {

TEST_P(Caching, ALeavingClientStopsAloneAndKeepsItsPrefill) {
  capacity_.sequences = 1;
  start();
  std::array<Reply, 3> replies;
  std::vector<RequestId> ids;
  ids.reserve(replies.size());
  for (Reply& reply : replies) {
    ids.push_back(service_->submit({noise(500, ids.size()), {.max_tokens = 2}}, std::ref(reply)));
  }
  for (int step = 0; step < 3; ++step) {
    service_->step();
  }
  service_->cancel(ids[0]);
  service_->cancel(ids[1]);
  service_->step();
  EXPECT_EQ(replies[0].finished.value().reason, FinishReason::cancelled);
  EXPECT_EQ(replies[1].finished.value().reason, FinishReason::cancelled);
  finish_all(*service_);
  EXPECT_EQ(replies[2].content, right_reply(noise(500, 2), 2));
  EXPECT_EQ(ask(noise(500, 0)), 300);
}

TEST_P(Caching, OthersGenerateWhileAPrefixIsLoaded) {
  use_disk();
  ask(noise(400, 1));
  std::promise<void> gate;
  const std::shared_future<void> opened = gate.get_future().share();
  device_.on_import = [opened] { opened.wait(); };
  start();
  std::array<Reply, 3> replies;
  service_->submit({noise(400, 1), {.max_tokens = 2}}, std::ref(replies[0]));
  const RequestId leaver =
      service_->submit({noise(400, 1), {.max_tokens = 2}}, std::ref(replies[1]));
  service_->submit({noise(20, 2), {.max_tokens = 30}}, std::ref(replies[2]));
  service_->step();
  service_->cancel(leaver);
  while (!replies[2].finished) {
    service_->step();
  }
  EXPECT_TRUE(replies[1].finished);
  EXPECT_FALSE(replies[0].finished);
  gate.set_value();
  finish_all(*service_);
  EXPECT_EQ(replies[0].cached(), 399);
  EXPECT_EQ(replies[0].content, right_reply(noise(400, 1), 2));
  expect_no_leak();
}

TEST_P(Caching, CallersTakeTurns) {
  capacity_.sequences = 1;
  start();
  std::string order;
  for (const char caller : std::string_view("aaaabbc")) {
    service_->submit(
        {noise(10, 1), {.max_tokens = 1, .caller = static_cast<std::uint64_t>(caller)}},
        [&order, caller](const Event& event) {
          order.append(std::holds_alternative<Finished>(event) ? 1 : 0, caller);
        });
  }
  finish_all(*service_);
  EXPECT_EQ(order, "abcabaa");
}

TEST_P(Caching, ASlowPromptTakesFewRowsBesideAStream) {
  int most_rows = 0;
  device_.observe = [&](const Batch& batch) {
    std::this_thread::sleep_for(std::chrono::milliseconds(3) * (batch.rows() - 1));
    most_rows = std::max(most_rows, batch.rows());
  };
  std::array<Reply, 2> replies;
  service_->submit({noise(1, 1), {.max_tokens = 100}}, std::ref(replies[0]));
  service_->submit({noise(120, 2), {.max_tokens = 1}}, std::ref(replies[1]));
  finish_all(*service_);
  EXPECT_LT(most_rows, 60);
  EXPECT_EQ(replies[1].content, right_reply(noise(120, 2), 1));
}

TEST_P(Caching, AShortPromptDoesNotWaitForALongOne) {
  std::array<Reply, 2> replies;
  service_->submit({noise(700, 1), {.max_tokens = 1}}, std::ref(replies[0]));
  service_->submit({noise(20, 2), {.max_tokens = 1}}, std::ref(replies[1]));
  while (!replies[1].finished) {
    service_->step();
  }
  EXPECT_LT(rows_, 400);
  finish_all(*service_);
}

TEST_P(Caching, RequestsThatArriveTogetherComputeTheirPrefixOnce) {
  std::array<Reply, 4> replies;
  for (Token last = 0; Reply & reply : replies) {
    service_->submit({noise(640, 1) + Tokens{last++}, {.max_tokens = 1}}, std::ref(reply));
  }
  finish_all(*service_);
  EXPECT_EQ(rows_, 640 + 4);
}

TEST_P(Caching, RunningOutOfPagesPausesARequest) {
  for (const bool use_cache : {true, false}) {
    start();
    std::array<Reply, 3> replies;
    for (unsigned seed = 0; Reply & reply : replies) {
      service_->submit({noise(250, seed++), {.max_tokens = 200, .use_cache = use_cache}},
                       std::ref(reply));
    }
    finish_all(*service_);
    EXPECT_GT(service_->counters().preemptions, 0);
    for (unsigned seed = 0; const Reply& reply : replies) {
      EXPECT_EQ(reply.content, right_reply(noise(250, seed++), 200));
    }
    expect_no_leak();
  }
}

TEST_P(Caching, ManyThreadsGetTheirOwnRepliesAndLeakNothing) {
  options_.cache = {.ram_bytes = 6 * slot_bytes(CacheGroup::full),
                    .snapshot_bytes = 4 * slot_bytes(CacheGroup::recurrent),
                    .disk_bytes = 30 * slot_bytes(CacheGroup::full)};
  use_disk();
  constexpr int clients = 6;
  constexpr int requests = 25;
  const auto client = [&](unsigned seed) {
    std::mt19937 random(seed);
    const auto below = [&](int count) { return static_cast<int>(random() % count); };
    for (int round = 0; round < requests; ++round) {
      const Tokens prompt = noise(1 + below(600), below(4)) + noise(below(3) * 40, below(3));
      const int length = 1 + below(40);
      Reply reply;
      const auto done = std::make_shared<std::promise<void>>();
      const std::future<void> finished = done->get_future();
      const RequestId id =
          service_->submit({prompt, {.max_tokens = length}}, [&reply, done](const Event& event) {
            reply(event);
            if (std::holds_alternative<Finished>(event)) {
              done->set_value();
            }
          });
      const bool leaves = below(8) == 0;
      if (leaves) {
        service_->cancel(id);
      }
      finished.wait();
      EXPECT_EQ(reply.content,
                right_reply(prompt, leaves ? static_cast<int>(reply.content.size()) : length));
    }
  };
  std::jthread engine_thread([&] { service_->run(); });
  {
    std::vector<std::jthread> threads;
    threads.reserve(clients);
    for (int seed = 0; seed < clients; ++seed) {
      threads.emplace_back(client, seed);
    }
  }
  service_->drain();
  engine_thread.join();
  const ServiceCounters counters = service_->counters();
  EXPECT_EQ(counters.requests, clients * requests);
  EXPECT_EQ(counters.failed, 0);
  EXPECT_GT(counters.cached_tokens, 0);
  expect_no_leak();
  service_.reset();
  EXPECT_EQ(engine_->free_pages(), capacity_.pages);
  EXPECT_EQ(engine_->pool(CacheGroup::windowed).free(), engine_->limits().window_pages);
}

TEST_P(Caching, AStopStringEndsAReplyThatTheDeviceHasRunPast) {
  const Tokens prompt = noise(100, 1);
  const std::string text = right_reply(prompt, 12);
  const Reply reply = answer(*service_, {prompt, {.max_tokens = 50, .stops = {text.substr(8)}}});
  EXPECT_EQ(reply.content, text.substr(0, 8));
  EXPECT_EQ(reply.finished.value().reason, FinishReason::stop_string);
  EXPECT_EQ(reply.finished.value().usage.generated_tokens, 12);
  EXPECT_EQ(rows_, 100 + 11 + (device_.queue_depth > 0 ? 1 : 0));
  EXPECT_GE(ask(prompt + Tokens(text.begin(), text.end()) + noise(5, 2)), 100 + 11);
}

TEST(PromptPacer, AllowsWhatFitsInTheDelayOrInTwoSlowSteps) {
  using std::chrono::milliseconds;
  PromptPacer pacer(512);
  EXPECT_EQ(pacer.prompt_rows(), 32);
  pacer.record(0, milliseconds(4));
  pacer.record(100, milliseconds(74));
  EXPECT_EQ(pacer.prompt_rows(), 85);
  pacer.record(1, milliseconds(8));
  EXPECT_EQ(pacer.prompt_rows(), 85) << "so few rows say nothing of their cost";
  pacer.record(0, milliseconds(100));
  EXPECT_EQ(pacer.prompt_rows(), 285);
  pacer.record(512, milliseconds(20));
  EXPECT_EQ(pacer.prompt_rows(), 512);
}

}  // namespace
}  // namespace kamerton::test
