#include "engine/pipeline.h"

#include <gmock/gmock.h>

#include <array>
#include <numeric>

#include "backends/conformance/compare.h"
#include "backends/conformance/suite.h"
#include "models/tiny_model.h"

namespace kamerton {
namespace {

using Floats = std::vector<float>;
using Bytes = std::vector<std::byte>;

/// A real device that lacks one kind of op, or one variant.
class LimitedDevice : public Device {
 public:
  LimitedDevice(const Device& real, std::string_view lacking) : real_(real), lacking_(lacking) {}

  [[nodiscard]] const DeviceInfo& info() const override { return real_.info(); }
  [[nodiscard]] DeviceMemory memory() const override { return real_.memory(); }
  [[nodiscard]] std::vector<Choice> choices() const override { return {}; }
  [[nodiscard]] DeviceRates measure_rates(const StageOptions& /*options*/) const override {
    return {};
  }
  [[nodiscard]] std::optional<std::string> why_unsupported(const Program& /*program*/,
                                                           const Op& op) const override {
    const OpTraits traits = traits_of(op);
    const bool lacks = !lacking_.empty() && (traits.name == lacking_ || traits.variant == lacking_);
    return lacks ? std::optional("it has no kernel") : std::nullopt;
  }
  [[nodiscard]] MemoryUse estimate(const Program& program, OpRange ops,
                                   const StageOptions& options) const override {
    return real_.estimate(program, ops, options);
  }
  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               const StageOptions& options) const override {
    require_support(*this, program, ops, options);
    return real_.compile(program, ops, options);
  }

 private:
  const Device& real_;
  std::string_view lacking_;
};

/// One sequence of a model with recurrent, attention and expert layers, on real devices.
class SplitRun {
 public:
  /// The target claims that it cannot run the op named `unsupported`.
  SplitRun(const char* host, const char* target, EngineOptions options,
           std::string_view unsupported = {})
      : target_(targets_.find(target), unsupported) {
    // Dense matrices and the first layer's experts are streamed from 4 rows, and the last layer's
    // experts never, since they see only the outputs.
    options.stream_rows = 4;
    const Device* second = &target_;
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
      const OutputRequest output{rows - 1, {.logits_from = 0}};
      pipeline_->submit({tokens, {&segment, 1}, {&output, 1}}, program_.all());
      const Prediction prediction = pipeline_->wait()[0];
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
    const auto move = [&](CacheGroup group, SlotId from, SlotCopy here) {
      Bytes bytes(CacheLayout(program_, {}).slot_bytes(group));
      other.pipeline_->export_slot({group, from}, bytes);
      pipeline_->import_slot({group, here.from}, bytes);
      pipeline_->copy_slots(group, {&here, 1});
    };
    move(CacheGroup::full, other.pages_[0], {pages_[0], 3});
    move(CacheGroup::recurrent, other.state_, {state_, 1});
    pages_[0] = 3;
    state_ = 1;
    position_ = other.position_;
  }

 private:
  Program program_ = conformance::make_hybrid_model(128);
  DeviceRegistry hosts_;
  DeviceRegistry targets_;
  LimitedDevice target_;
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

TEST(Splits, PutAnOpThatTheTargetLacksOnTheHostAndSaySo) {
  const Floats whole = unsplit_logits();
  for (const std::string op : {"Attention", "ShortConv", "DeltaNet", "Route", "Experts", "Norm"}) {
    SplitRun run("reference", "reference", {.gpu_layers = all_layers}, op);
    EXPECT_EQ(run.feed(), whole) << op;
    EXPECT_THAT(run.placement().warnings,
                testing::ElementsAre(testing::MatchesRegex(
                    "the CPU runs [0-9] " + op + " ops?, since on reference it has no kernel")));

    // The two stages' parts of a slot may now lie in either order.
    SplitRun first("reference", "reference", {.gpu_layers = all_layers}, op);
    first.feed({20});
    SplitRun second("reference", "reference", {.gpu_layers = all_layers});
    second.take_over(first);
    EXPECT_EQ(second.feed({1, 5}), first.feed({1, 5})) << op;
  }
}

TEST(Splits, KeepTheOpsThatShareACacheTogether) {
  Program program = test::TinyModel().build().program;
  for (const OpRange layer : std::span(program.layers).last(2)) {
    std::get<AttentionOp>(program.ops[layer.begin + 1]).cache.shared = 0;
  }
  std::get<AttentionOp>(program.ops[program.layers.back().begin + 1]).heads.sinks = {0, 0};
  DeviceRegistry hosts;
  DeviceRegistry targets;
  const LimitedDevice target(targets.find("reference"), "with sinks");
  EXPECT_EQ(place(program, hosts.cpu(), {{&target}}, {.gpu_layers = all_layers}, {.context = 64})
                .describe(program),
            "CPU (2 layers) + reference (1 layer, matrices of 2)");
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
