#include <cmath>

#include "service/fixture.h"

namespace kamerton::test {
namespace {

using testing::FloatNear;
using testing::Pointwise;
using Vector = std::vector<float>;

/// A model that only looks its tokens up, so that the right rows are in its table.
class Embeddings : public testing::TestWithParam<bool> {
 protected:
  Embeddings() {
    const EmbedOp embed = std::get<EmbedOp>(model_.program.ops.front());
    model_.program.ops = {embed};
    model_.program.layers.clear();
    if (GetParam()) {  // This op needs whole sequences, and nothing reads its output.
      model_.program.activations.push_back({"unfolded", TinyModel::width});
      const auto unfolded = static_cast<ActivationId>(model_.program.activations.size() - 1);
      model_.program.ops.emplace_back(UnfoldOp{.input = embed.output, .output = unfolded});
    }
    model_.program.entry_points = {
        {.ops = model_.program.all(), .yield = EntryPoint::Yield::rows, .output = embed.output}};
    engine_.emplace(model_,
                    place(model_.program, registry_, {.devices = {"reference"}, .step_rows = 8},
                          {.context = 20, .sequences = 2}));
  }

  [[nodiscard]] Vector mean_of(const Tokens& tokens) const {
    const Tensor& table = std::get<EmbedOp>(model_.program.ops.front()).table;
    Vector all(table.elements());
    decode_weights(table.format, table.bytes, all);
    Vector mean(TinyModel::width);
    for (const Token token : tokens) {
      for (int index = 0; index < TinyModel::width; ++index) {
        mean[index] += all[token * TinyModel::width + index] / static_cast<float>(tokens.size());
      }
    }
    return mean;
  }

  TinyModel file_;
  Model model_ = file_.build();
  Tokenizer tokenizer_{file_.metadata};
  DeviceRegistry registry_;
  std::optional<Engine> engine_;
};

INSTANTIATE_TEST_SUITE_P(Models, Embeddings, testing::Bool(),
                         [](const auto& test) { return test.param ? "Whole" : "Chunked"; });

TEST_P(Embeddings, PoolEachInputInOrder) {
  const std::vector<Tokens> inputs{
      {1, 2, 3, 4, 5, 6, 7}, {8}, {9, 10, 11, 12}, {13, 14, 15, 16, 17, 18}};
  for (const Pooling pooling : {Pooling::mean, Pooling::cls, Pooling::last}) {
    Service service(*engine_, tokenizer_, std::nullopt, {.pooling = pooling});
    service.warm_up();
    const Reply reply = answer(
        service, {EmbeddingInputs{.inputs = {inputs.begin(), inputs.end()}, .normalize = false}});
    ASSERT_EQ(reply.embeddings.size(), inputs.size());
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      const Tokens& input = inputs[index];
      const Tokens one{pooling == Pooling::cls ? input.front() : input.back()};
      EXPECT_THAT(reply.embeddings[index],
                  Pointwise(FloatNear(1e-6F), mean_of(pooling == Pooling::mean ? input : one)));
    }
    EXPECT_EQ(reply.finished.value().usage.prompt_tokens, 18);
  }
}

TEST_P(Embeddings, AreCutAndThenNormalised) {
  Service service(*engine_, tokenizer_, std::nullopt);
  const Vector whole = mean_of({'a'});
  const float length = std::hypot(whole[0], whole[1]);
  const Reply reply = answer(
      service, {EmbeddingInputs{.inputs = {MarkedText("a", Origin::user)}, .dimensions = 2}});
  EXPECT_THAT(reply.embeddings.at(0),
              Pointwise(FloatNear(1e-6F), Vector{whole[0] / length, whole[1] / length}));
}

TEST_P(Embeddings, RefuseWhatCannotRun) {
  Service service(*engine_, tokenizer_, std::nullopt);
  const auto embed = [&](EmbeddingInputs inputs) { answer(service, {std::move(inputs)}); };
  EXPECT_THROW(embed({}), ArgumentError);
  EXPECT_THROW(embed({.inputs = {Tokens{1}, Tokens{}}}), ArgumentError);
  EXPECT_THROW(embed({.inputs = {Tokens{-1}}}), ArgumentError);
  EXPECT_THROW(embed({.inputs = {Tokens{1}}, .dimensions = TinyModel::width + 1}), ArgumentError);
  EXPECT_THROW(embed({.inputs = {Tokens(21)}}), ContextOverflowError);
  EXPECT_THROW(answer(service, {Tokens{1}}), UnsupportedError);
}

TEST_P(Embeddings, RequestsTakeTurns) {
  Service service(*engine_, tokenizer_, std::nullopt);
  EmbeddingInputs batch;
  batch.inputs.assign(400, Tokens(4));
  Reply many;
  service.submit({batch}, std::ref(many));
  service.step();
  Reply one;
  service.submit({EmbeddingInputs{.inputs = {Tokens(4)}}}, std::ref(one));
  while (!one.finished) {
    service.step();
  }
  EXPECT_LE(many.embeddings.size(), 4);
  finish_all(service);
  EXPECT_EQ(many.embeddings.size(), 400);
}

TEST_P(Embeddings, CancellingFreesThePages) {
  Service service(*engine_, tokenizer_, std::nullopt);
  Reply reply;
  const RequestId id = service.submit(
      {EmbeddingInputs{.inputs = {Tokens(7), Tokens(7), Tokens(7)}}}, std::ref(reply));
  service.step();
  service.cancel(id);
  service.step();
  EXPECT_EQ(reply.finished.value().reason, FinishReason::cancelled);
  EXPECT_EQ(engine_->free_pages(), engine_->limits().pages);
}

}  // namespace
}  // namespace kamerton::test
