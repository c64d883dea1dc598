// Models whose state is all that they remember, and those that have one only for a drafter.

#include <array>

#include "service/caching.h"

namespace kamerton::test {
namespace {

/// A service on the reference device, so that a reply depends on what the state holds.
class States : public testing::Test {
 protected:
  void start() {
    if (service_) {
      service_->drain();
      service_->run();
    }
    service_.reset();
    model_.program.validate();
    engine_.emplace(model_, place(model_.program, registry_,
                                  {.devices = {"reference"}, .tune = false}, capacity_));
    options_.cache_secret = directory_.path() / "secret";
    service_.emplace(*engine_, tokenizer_, std::nullopt, options_);
  }

  static Request request_for(const Tokens& prompt, bool use_cache = true) {
    return {prompt,
            {.sampling = {.temperature = 0},
             .max_tokens = 30,
             .ignore_end = true,
             .use_cache = use_cache}};
  }

  /// Returns the cached tokens, which must not change the reply.
  int ask(const Tokens& prompt) {
    const Reply reply = answer(*service_, request_for(prompt));
    EXPECT_EQ(reply.content, answer(*service_, request_for(prompt, false)).content);
    return reply.cached();
  }

  TemporaryDirectory directory_;
  TinyModel file_;
  Model model_ = file_.build();
  Tokenizer tokenizer_{file_.metadata};
  DeviceRegistry registry_;
  Capacity capacity_{.context = 384, .pages = 7, .adjustments = 1};
  ServiceOptions options_;
  std::optional<Engine> engine_;
  std::optional<Service> service_;
};

class NoAttention : public States {
 protected:
  NoAttention() { remove_attention(model_.program); }
};

TEST_F(NoAttention, SequencesDoNotShareTheContext) {
  capacity_.sequences = 3;
  start();
  std::array<Reply, 3> replies;
  for (unsigned seed = 0; Reply & reply : replies) {
    service_->submit(request_for(noise(350, seed++)), std::ref(reply));
  }
  service_->step();
  EXPECT_EQ(service_->counters().running, 3);
  finish_all(*service_);
  EXPECT_EQ(service_->counters().preemptions, 0);
  EXPECT_THROW(service_->submit(request_for(noise(385, 0)), Reply()), ArgumentError);
}

TEST_F(NoAttention, SnapshotsComeBackFromRamAndFromTheDisk) {
  for (const bool on_disk : {false, true}) {
    options_.cache_folder = on_disk ? directory_.path() / "prompts" : "";
    start();
    EXPECT_EQ(ask(noise(300, 1)), 0);
    EXPECT_EQ(ask(noise(300, 2)), 0);
    if (on_disk) {
      start();
    }
    EXPECT_EQ(ask(noise(300, 1)), 299);
    EXPECT_EQ(ask(noise(300, 2) + noise(20, 3)), 299);
  }
}

TEST_F(NoAttention, PagesAreForgottenWithTheirSnapshots) {
  const std::size_t state = CacheLayout(model_.program, {}).slot_bytes(CacheGroup::recurrent);
  options_.cache.snapshot_bytes = 6 * state;
  start();
  for (unsigned seed = 0; seed < 8; ++seed) {
    ask(noise(300, seed));
  }
  service_->drain();
  service_->run();
  // Three prompts' two snapshots each, and their seven pages.
  EXPECT_THAT(service_->park_cache().entries, testing::SizeIs(3 * (2 + 7)));
}

TEST_F(NoAttention, DraftsChangeNoReply) {
  // It repeats itself, so the context has drafts to offer.
  const Tokens prompt = noise(40, 1) + noise(40, 1);
  start();
  const std::string plain = answer(*service_, request_for(prompt)).content;
  capacity_.drafts = true;
  options_.speculation = {.most_drafts = 3, .least_drafts = 3};
  start();
  EXPECT_EQ(answer(*service_, request_for(prompt)).content, plain);
  EXPECT_GT(service_->counters().drafted_tokens, 0);
}

TEST_F(States, ADraftersStateNeedsNoSnapshotAndIsClearedInstead) {
  Program& program = model_.program;
  const auto previous = static_cast<ActivationId>(program.activations.size());
  program.activations.push_back({"previous", TinyModel::width});
  program.ops.insert(program.ops.begin() + 1,
                     CarryOp{.input = 0, .width = TinyModel::width, .output = previous});
  for (OpRange& layer : program.layers) {
    layer = {layer.begin + 1, layer.end + 1};
  }
  program.entry_points.front().ops = program.all();
  start();
  ask(noise(300, 1));
  EXPECT_EQ(ask(noise(100, 1) + Tokens(50, '!')), 100);

  const SequenceId id = engine_->create();
  const auto state_is_clear = [&] {
    Bytes state(engine_->layout().slot_bytes(CacheGroup::recurrent));
    engine_->export_slot({CacheGroup::recurrent, id}, 0, state);
    return state == Bytes(state.size());
  };
  engine_->submit(id, noise(10, 1));
  engine_->step();
  EXPECT_FALSE(state_is_clear());
  engine_->truncate(id, 5);
  EXPECT_THAT(engine_->tokens(id), testing::SizeIs(5));
  EXPECT_TRUE(state_is_clear());
  engine_->release(id);
}

}  // namespace
}  // namespace kamerton::test
