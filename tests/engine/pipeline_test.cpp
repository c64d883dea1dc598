#include "engine/pipeline.h"

#include <gmock/gmock.h>

#include <array>
#include <numeric>

#include "backends/conformance/compare.h"
#include "backends/conformance/suite.h"

namespace kamerton {
namespace {

using Floats = std::vector<float>;
using Bytes = std::vector<std::byte>;

/// One sequence of a model with recurrent, attention and expert layers, on real devices.
class SplitRun {
 public:
  SplitRun(const char* host, const char* target, EngineOptions options) {
    // Dense matrices and the first layer's experts are streamed from 4 rows, and the last layer's
    // experts never, since they see only the outputs.
    options.stream_rows = 4;
    const Device* second = &targets_.find(target);
    placement_ =
        place(program_, hosts_.find(host), {&second, 1}, options, {.context = 128, .sequences = 2});
    pipeline_ = std::make_unique<Pipeline>(program_, placement_);
  }

  [[nodiscard]] const Placement& placement() const { return placement_; }

  /// The logits after each step, one after another. Steps alternate between the routes.
  Floats feed(const std::vector<int>& steps = {9, 1, 3, 60, 1, 4, 1}) {
    Floats logits;
    for (const int rows : steps) {
      std::vector<Token> tokens(rows);
      std::iota(tokens.begin(), tokens.end(), position_);
      const Segment segment{.rows = rows, .position = position_, .pages = pages_, .state = state_};
      const OutputRequest output{rows - 1, {.all_logits = true}};
      const Prediction prediction =
          pipeline_->run({tokens, {&segment, 1}, {&output, 1}}, std::span<double>())[0];
      logits.insert(logits.end(), prediction.logits.begin(), prediction.logits.end());
      position_ += rows;
    }
    return logits;
  }

  Floats last_logits() {
    const ActivationId id = std::get<SelectOp>(program_.ops.back()).logits;
    Floats logits(program_.activations[id].width);
    pipeline_->read(id, logits);
    return logits;
  }

  /// Carries on from where another left off, within the first page, in a copy of its state.
  void take_over(SplitRun& other) {
    Bytes page(portable_page_bytes(program_.ops, {}));
    Bytes state(portable_state_bytes(program_.ops));
    other.pipeline_->export_page(other.pages_[0], page);
    other.pipeline_->export_state(other.state_, state);
    pipeline_->import_page(pages_[0], page);
    pipeline_->import_state(state_, state);
    pipeline_->copy_page({pages_[0], 3});
    pipeline_->copy_state(state_, 1);
    pages_[0] = 3;
    state_ = 1;
    position_ = other.position_;
  }

 private:
  Program program_ = conformance::make_hybrid_model(128);
  DeviceRegistry hosts_;
  DeviceRegistry targets_;
  Placement placement_;
  std::unique_ptr<Pipeline> pipeline_;
  std::array<PageId, 2> pages_{2, 0};
  StateId state_ = 0;
  int position_ = 0;
};

/// Every cut by layers and by experts, with and without streaming.
std::vector<EngineOptions> all_splits() {
  std::vector<EngineOptions> splits;
  for (const bool stream : {false, true}) {
    for (int offloaded = 0; offloaded <= 4; ++offloaded) {
      for (const int experts : {0, 1, all_layers}) {
        splits.push_back({.gpu_layers = offloaded, .cpu_expert_layers = experts, .stream = stream});
      }
    }
  }
  return splits;
}

Floats unsplit_logits() {
  return SplitRun("reference", "reference", {.gpu_layers = all_layers}).feed();
}

TEST(Splits, ChangeNoBitBetweenLikeDevices) {
  const Floats whole = unsplit_logits();
  int streaming = 0;
  for (const EngineOptions& options : all_splits()) {
    SplitRun run("reference", "reference", options);
    EXPECT_EQ(run.feed(), whole) << *options.gpu_layers << " " << *options.cpu_expert_layers;
    streaming += run.placement().routes.size() > 1 ? 1 : 0;
    const Floats last = run.last_logits();
    EXPECT_TRUE(std::equal(last.rbegin(), last.rend(), whole.rbegin()));
  }
  EXPECT_EQ(streaming, 14);
}

TEST(Splits, BetweenTheCpuAndTheReferenceMatchTheReference) {
  const Floats whole = unsplit_logits();
  const int width = static_cast<int>(whole.size()) / 7;
  // The weights are F32, so only the F16 cache can round differently.
  const conformance::Expected expected{width, whole,
                                       conformance::relative_noise(whole, width, 1e-4F)};
  for (const EngineOptions& options : all_splits()) {
    conformance::expect_close("CPU first", SplitRun("CPU", "reference", options).feed(), expected);
    conformance::expect_close("CPU last", SplitRun("reference", "CPU", options).feed(), expected);
  }
}

TEST(Splits, ShareOneLayoutOfPagesAndStates) {
  SplitRun first("reference", "reference", {.gpu_layers = 3, .cpu_expert_layers = all_layers});
  first.feed({20});
  std::vector<Floats> continued;
  for (const int offloaded : {0, 2, 3, 4}) {
    SplitRun second("reference", "reference", {.gpu_layers = offloaded});
    second.take_over(first);
    continued.push_back(second.feed({1, 5}));
  }
  EXPECT_THAT(continued, testing::Each(first.feed({1, 5})));
}

}  // namespace
}  // namespace kamerton
