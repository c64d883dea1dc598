#include "engine/engine.h"

#include <gmock/gmock.h>

#include <map>
#include <numeric>
#include <random>

#include "base/error.h"
#include "engine/fake_device.h"
#include "models/tiny_model.h"

namespace kamerton {
namespace {

using test::digest;
using test::TinyModel;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Tokens = std::vector<Token>;

Tokens counting(int count, Token first = 0) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

class Bookkeeping : public testing::Test {
 protected:
  Engine& load(const Capacity& capacity, int step_rows) {
    device_.predict = [](auto history, const Selection&) { return digest(history); };
    device_.observe = [this](const Batch& batch) {
      std::vector<int>& rows = steps_.emplace_back();
      for (const Segment& segment : batch.segments) {
        rows.push_back(segment.rows);
      }
    };
    return engine_.emplace(model_,
                           place(model_.program, device_, {}, {.step_rows = step_rows}, capacity));
  }

  void drain() {
    while (!engine_->idle()) {
      engine_->step();
    }
  }

  /// Each step's segment sizes.
  std::vector<std::vector<int>> steps_;
  Model model_ = TinyModel().build();
  test::FakeDevice device_;

 private:
  std::optional<Engine> engine_;
};

TEST_F(Bookkeeping, EveryPredictionSeesItsOwnHistoryWhateverForksAndTruncates) {
  constexpr int context = 200;
  constexpr int sequences = 5;
  Engine& engine = load({.context = context, .sequences = sequences, .outputs = 7}, 50);
  const int all_pages = engine.free_pages();
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  const auto below = [&](std::size_t count) { return static_cast<int>(random() % count); };

  std::map<SequenceId, Tokens> truth{{engine.create(), {}}};
  for (int round = 0; round < 1500; ++round) {
    const auto chosen = std::next(truth.begin(), below(truth.size()));
    if (const int action = below(4); action < 2 && truth.size() < sequences) {
      truth[engine.fork(chosen->first)] = chosen->second;
    } else if (action == 2 && truth.size() > 1) {
      engine.release(chosen->first);
      truth.erase(chosen);
    } else {
      chosen->second.resize(below(chosen->second.size() + 1));
      engine.truncate(chosen->first, static_cast<int>(chosen->second.size()));
    }

    int awaited = 0;
    for (auto& [id, tokens] : truth) {
      const int room = context - static_cast<int>(tokens.size());
      const Tokens more = counting(std::min(room, below(4) == 0 ? below(90) : below(2)), below(99));
      const int outputs = below(more.size() + 1);
      engine.submit(id, more, {}, outputs);
      tokens.insert(tokens.end(), more.begin(), more.end());
      awaited += outputs;
    }
    while (!engine.idle()) {
      for (const Output& output : engine.step()) {
        ASSERT_EQ(output.prediction.candidates[0].token,
                  digest(std::span(truth[output.sequence]).first(output.position + 1)));
        --awaited;
      }
    }
    ASSERT_EQ(awaited, 0);
  }
  for (const auto& [id, tokens] : truth) {
    engine.release(id);
  }
  EXPECT_EQ(engine.free_pages(), all_pages);
}

TEST_F(Bookkeeping, AForkCostsOnePageWhenItFirstWrites) {
  Engine& engine = load({.context = 256, .sequences = 2}, 256);
  const SequenceId parent = engine.create();
  engine.submit(parent, counting(130));
  drain();
  const SequenceId child = engine.fork(parent);
  EXPECT_EQ(engine.free_pages(), 5);
  engine.submit(child, counting(1));
  engine.submit(parent, counting(1));
  drain();
  EXPECT_EQ(engine.free_pages(), 4);
}

TEST_F(Bookkeeping, ARecurrentStateIsCopiedByAForkAndLostByACut) {
  test::add_recurrent_op(model_.program);
  Engine& engine = load({.context = 128, .sequences = 2}, 16);
  const SequenceId parent = engine.create();
  engine.submit(parent, counting(70));
  drain();
  const SequenceId child = engine.fork(parent);
  engine.truncate(parent, 69);
  EXPECT_TRUE(engine.tokens(parent).empty());
  engine.truncate(child, 70);
  engine.submit(parent, counting(5));
  engine.submit(child, counting(1, 70));
  EXPECT_EQ(engine.step()[0].prediction.candidates[0].token, digest(counting(71)));
}

TEST_F(Bookkeeping, GenerationIsNotStalledByALongPrompt) {
  Engine& engine = load({.context = 128, .sequences = 3}, 16);
  engine.submit(engine.create(), counting(20));
  engine.submit(engine.create(), counting(14));
  engine.submit(engine.create(), counting(1));
  drain();
  EXPECT_THAT(steps_,
              ElementsAre(ElementsAre(1), ElementsAre(15), ElementsAre(5, 11), ElementsAre(3)));
}

TEST_F(Bookkeeping, ManyGeneratingRowsShareTheirBatchWithPrompts) {
  Engine& engine = load({.context = 64, .sequences = max_decode_rows + 2}, 64);
  for (int count = 0; count <= max_decode_rows; ++count) {
    engine.submit(engine.create(), counting(1));
  }
  engine.submit(engine.create(), counting(20));
  drain();
  EXPECT_THAT(steps_, ElementsAre(testing::SizeIs(max_decode_rows + 2)));
}

TEST_F(Bookkeeping, BothBatchesOfAStepAreInFlightBeforeTheFirstIsRead) {
  device_.queue_depth = 2;
  Engine& engine = load({.context = 64, .sequences = 2}, 64);
  engine.submit(engine.create(), counting(20));
  engine.submit(engine.create(), counting(1));
  engine.launch();
  EXPECT_THAT(steps_, ElementsAre(ElementsAre(1), ElementsAre(20)));
  EXPECT_EQ(engine.wait()[0].prediction.candidates[0].token, digest(counting(1)));
  ASSERT_TRUE(engine.busy());
  EXPECT_EQ(engine.wait()[0].prediction.candidates[0].token, digest(counting(20)));
  EXPECT_TRUE(engine.idle() && !engine.busy());
}

TEST_F(Bookkeeping, MemoriesAreMadeInTheOrderAskedFor) {
  Engine& engine = load({.context = 64, .sequences = 2}, 64);
  device_.receive = [](ActivationId) {};
  EntryPoint entry = model_.text();
  entry.yield = EntryPoint::Yield::memory;
  entry.inputs = {0};
  const std::vector<float> rows(std::size_t{4} * model_.program.activations[0].width);
  const SequenceId older = engine.create();
  const SequenceId younger = engine.create();
  engine.submit_memory(younger, entry, rows);
  engine.submit_memory(older, entry, rows);
  engine.step();
  EXPECT_EQ(engine.sequences().cached(younger), 4);
  EXPECT_EQ(engine.sequences().cached(older), 0);
}

TEST_F(Bookkeeping, AWindowTakesFewPagesHoweverLongTheSequence) {
  test::add_window(model_.program, 100);
  Engine& engine = load({.context = 6400, .sequences = 2}, 128);
  EXPECT_EQ(engine.limits().window_pages, 2 * (3 + 2) + 2);
  const Tokens text(6000, 7);
  const SequenceId parent = engine.create();
  engine.submit(parent, text);
  drain();
  const SequenceId child = engine.fork(parent);
  engine.truncate(child, 5990);
  engine.submit(child, Tokens(11, 7));
  EXPECT_EQ(engine.step()[0].prediction.candidates[0].token, digest(Tokens(6001, 7)));

  engine.truncate(parent, 5000);
  EXPECT_TRUE(engine.tokens(parent).empty()) << "its window has moved on";
  engine.release(child);
  EXPECT_EQ(engine.pool(CacheGroup::windowed).free(), engine.limits().window_pages);
}

TEST_F(Bookkeeping, AdjustmentsStayWithinTheLimit) {
  Engine& engine = load({.context = 64, .outputs = 8, .adjustments = 4}, 64);
  const std::vector<LogitAdjustment> adjustments{{.token = 1}, {.token = 2}};
  engine.submit(engine.create(), counting(8), {.adjustments = adjustments}, 5);
  drain();
  EXPECT_THAT(steps_, ElementsAre(ElementsAre(5), ElementsAre(2), ElementsAre(1)));
}

TEST_F(Bookkeeping, AFullCacheIsAnErrorThatReleasingCures) {
  Engine& engine = load({.context = 128, .sequences = 2, .pages = 2}, 128);
  const SequenceId first = engine.create();
  engine.submit(first, counting(10));
  engine.submit(engine.create(), counting(100));
  EXPECT_THAT([&] { drain(); }, ThrowsMessage<ResourceError>(HasSubstr("128 tokens is full")));
  engine.release(first);
  EXPECT_EQ(engine.step()[0].prediction.candidates[0].token, digest(counting(100)));
}

TEST_F(Bookkeeping, BadSubmissionsChangeNothing) {
  Engine& engine = load({.context = 10}, 8);
  const SequenceId id = engine.create();
  EXPECT_THROW(engine.submit(id, counting(11)), ArgumentError);
  EXPECT_THROW(engine.submit(id, Tokens{1, -1}), ArgumentError);
  EXPECT_THROW(engine.submit(id, Tokens{TinyModel::vocabulary}), ArgumentError);
  EXPECT_THROW(engine.create(), ResourceError);
  EXPECT_TRUE(engine.idle() && engine.tokens(id).empty());
}

TEST_F(Bookkeeping, WorkCountsWeightsOncePerStepAndTheCachePerPosition) {
  Engine& engine = load({.context = 64}, 64);
  const SequenceId id = engine.create();
  engine.submit(id, counting(9));
  drain();
  engine.take_tally();
  engine.submit(id, counting(1));
  drain();
  const Work work = engine.work(engine.take_tally(), engine.model().program.all());
  const int weights = 3 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 96) + 64 * 260;
  EXPECT_EQ(work.bytes, 4 * weights + 3 * 10 * 2 * 32 * 2);
  EXPECT_EQ(work.operations, 2 * weights + 3 * 10 * 4 * 64);
}

/// The logits after each of a prompt's last tokens, with the layers on copies of the reference.
std::vector<float> logits_of(const EngineOptions& options) {
  const Model model = TinyModel().build();
  DeviceRegistry first;
  DeviceRegistry second;
  const Device* target = &second.find("reference");
  Engine engine(model, place(model.program, first.find("reference"), {&target, 1}, options,
                             {.context = 80, .sequences = 2, .outputs = 3}));
  const SequenceId parent = engine.create();
  engine.submit(parent, counting(66), {}, 0);
  while (!engine.idle()) {
    engine.step();
  }
  engine.submit(engine.fork(parent), counting(9), {.logits_from = 0}, 5);
  std::vector<float> logits;
  while (!engine.idle()) {
    for (const Output& output : engine.step()) {
      logits.insert(logits.end(), output.prediction.logits.begin(), output.prediction.logits.end());
    }
  }
  return logits;
}

TEST(Pipeline, NoCutOrChunkingChangesTheLogits) {
  const std::vector<float> whole = logits_of({.gpu_layers = 0});
  ASSERT_EQ(whole.size(), 5 * TinyModel::vocabulary);
  for (int offloaded = 1; offloaded <= TinyModel::layers + 1; ++offloaded) {
    EXPECT_EQ(logits_of({.gpu_layers = offloaded, .step_rows = 2 * offloaded - 1}), whole);
  }
}

}  // namespace
}  // namespace kamerton
