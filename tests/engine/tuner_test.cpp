#include "engine/tuner/tuner.h"

#include <gmock/gmock.h>

#include <array>
#include <map>
#include <set>
#include <thread>

#include "backends/cpu/device.h"
#include "backends/registry/only_by_name.h"
#include "base/error.h"
#include "engine/tuner/device_race.h"
#include "engine/tuner/miniature.h"
#include "engine/tuner/random_weights.h"
#include "engine/tuner/sample_track.h"
#include "engine/tuner/self_check.h"
#include "models/tiny_model.h"
#include "support/files.h"

namespace kamerton::tuner {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::StartsWith;

/// Says whether a fault shows in an op, for a batch of that many rows and a program that wide.
using Fault = std::function<bool(const Op& op, int rows, int width)>;

/// A real stage, but for one wrong row after each op in which the fault shows.
class FaultyStage : public Stage {
 public:
  FaultyStage(std::unique_ptr<Stage> real, const Program& program, Fault fault)
      : Stage(real->ops()), real_(std::move(real)), program_(program), fault_(std::move(fault)) {}

  void write(ActivationId id, std::span<const float> rows) override { real_->write(id, rows); }
  void read(ActivationId id, std::span<float> rows) override { real_->read(id, rows); }

  void submit(const Batch& batch, OpRange part) override {
    for (int index = part.begin; index < part.end; ++index) {
      predictions_ = real_->run(batch, {index, index + 1});
      const Op& op = program_.ops[index];
      if (fault_ && fault_(op, batch.rows(), program_.activations.front().width)) {
        predictions_ = {};
        for (const ActivationId id : traits_of(op).writes) {
          write(id, std::vector<float>(program_.activations[id].width, id == 0 ? 1e4F : 1.0F));
        }
      }
    }
  }

  std::span<const Prediction> wait() override { return predictions_; }

  void accept(const Segment& kept) override { real_->accept(kept); }

  std::span<const Prediction> profile(const Batch& batch, OpRange part,
                                      std::span<double> /*seconds*/) override {
    return run(batch, part);
  }
  void copy_slots(CacheGroup /*group*/, std::span<const SlotCopy> /*copies*/) override { FAIL(); }
  void export_slot(CacheSlot /*slot*/, std::span<std::byte> /*bytes*/) override { FAIL(); }
  void import_slot(CacheSlot /*slot*/, std::span<const std::byte> /*bytes*/) override { FAIL(); }

 private:
  std::unique_ptr<Stage> real_;
  const Program& program_;
  Fault fault_;
  std::span<const Prediction> predictions_;
};

/// The CPU, with one choice, whose candidate "planted" has a fault.
class FaultyDevice : public Device {
 public:
  FaultyDevice(std::vector<std::string> candidates, Fault fault)
      : choice_{"kernel", "", std::move(candidates), Course::small_batches},
        fault_(std::move(fault)) {}

  [[nodiscard]] const DeviceInfo& info() const override { return real_->info(); }
  [[nodiscard]] DeviceMemory memory() const override { return real_->memory(); }
  [[nodiscard]] std::vector<Choice> choices() const override { return {choice_}; }
  [[nodiscard]] DeviceRates measure_rates(const StageOptions& /*options*/) const override {
    return {};
  }
  [[nodiscard]] MemoryUse estimate(const Program& program, OpRange ops,
                                   const StageOptions& options) const override {
    return real_->estimate(program, ops, options);
  }
  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               const StageOptions& options) const override {
    return std::make_unique<FaultyStage>(
        real_->compile(program, ops, options), program,
        options.picks.get(choice_) == "planted" ? fault_ : Fault());
  }

 private:
  std::unique_ptr<Device> real_ = cpu::make_device();
  Choice choice_;
  Fault fault_;
};

std::vector<std::string> failed_ops(const SelfCheck& check, const Device& device) {
  std::vector<std::string> ops;
  for (const Verdict& verdict : check.run(device, {})) {
    if (!verdict.passed()) {
      ops.push_back(verdict.op);
    }
  }
  return ops;
}

/// Plants a fault in the ops that `is_wrong` picks, in prompts and then in single tokens. Returns
/// the ops that the check blames each time.
std::array<std::vector<std::string>, 2> blamed_for(const std::function<bool(const Op&)>& is_wrong) {
  static const SelfCheck check(std::array{WeightFormat::q4_k});
  const auto blamed = [&](bool in_prompts) {
    return failed_ops(check, FaultyDevice({"planted"}, [&](const Op& op, int rows, int /*width*/) {
                        return is_wrong(op) && (rows > 1) == in_prompts;
                      }));
  };
  return {blamed(true), blamed(false)};
}

template <typename... Kinds>
std::vector<std::string_view> names_of(const std::variant<Kinds...>& /*op*/) {
  return {Kinds::name...};
}

TEST(SelfCheck, CatchesAFaultInEveryOpAndBlamesThatOpAlone) {
  EXPECT_THAT(blamed_for([](const Op& /*op*/) { return false; }), Each(IsEmpty()));
  for (const std::string_view name : names_of(Op())) {
    EXPECT_THAT(blamed_for([&](const Op& op) { return traits_of(op).name == name; }),
                Each(AllOf(Not(IsEmpty()), Each(StartsWith(std::string(name))))))
        << name;
  }
}

template <typename Kind>
void expect_blamed(const std::string& label, bool (*is_wrong)(const Kind&)) {
  const auto in_op = [&](const Op& op) {
    return std::holds_alternative<Kind>(op) && is_wrong(std::get<Kind>(op));
  };
  EXPECT_THAT(blamed_for(in_op), Each(ElementsAre(label)));
}

TEST(SelfCheck, CatchesAFaultInEachKindOfAttentionAndConvolution) {
  expect_blamed<AttentionOp>("Attention windowed", [](auto& op) { return op.window() > 0; });
  expect_blamed<AttentionOp>("Attention gated", [](auto& op) { return op.heads.gated; });
  expect_blamed<AttentionOp>("Attention bidirectional",
                             [](auto& op) { return op.bidirectional() && op.reach() == 0; });
  expect_blamed<AttentionOp>("Attention two-sided window", [](auto& op) { return op.reach() > 0; });
  expect_blamed<AttentionOp>("Attention borrowing", [](auto& op) { return op.cache.borrowed; });
  expect_blamed<AttentionOp>("Attention with media",
                             [](auto& op) { return op.sees_media_both_ways(); });
  expect_blamed<AttentionOp>("Attention cross", [](auto& op) { return op.cross(); });
  expect_blamed<AttentionOp>("Attention indexed", [](auto& op) { return op.indexed() != nullptr; });
  expect_blamed<ScanOp>("Scan by state", [](auto& op) { return !op.decays_by_head(); });
  expect_blamed<ShortConvOp>("ShortConv", [](auto& op) { return !op.centered; });
  expect_blamed<ShortConvOp>("ShortConv centered", [](auto& op) { return op.centered; });
}

TEST(SelfCheck, LeavesRoundingAWideMarginInEveryFormat) {
  const std::unique_ptr<Device> device = cpu::make_device();
  for (const FormatInfo& format : weight_formats()) {
    for (Verdict verdict : SelfCheck({&format.format, 1}).run(*device, {})) {
      verdict.error *= 2;
      EXPECT_TRUE(verdict.passed()) << format.name << " " << verdict.op << " " << verdict.error;
    }
  }
}

RaceResult race_on(const Device& device) {
  const Model model = test::TinyModel().build();
  const EngineOptions options{.step_rows = 128};
  const Placement placement = place(model.program, device, {}, options, {.context = 128});
  return Tuner(model.program, placement, placement.stages.front(), options).run(RaceRules::quick());
}

bool in_attention(const Op& op, int /*rows*/, int /*width*/) {
  return std::holds_alternative<AttentionOp>(op);
}

TEST(Tuner, DropsACandidateThatFailsTheSelfCheck) {
  const RaceResult result = race_on(FaultyDevice({"sound", "planted"}, in_attention));
  EXPECT_THAT(result.picks.all(), IsEmpty());
  EXPECT_THAT(result.heats, Contains(Field(&Heat::fault, HasSubstr("wrong answer in Attention"))));
}

TEST(Tuner, DropsACandidateThatIsWrongOnlyForTheModelsShapes) {
  const auto fault = [](const Op& op, int rows, int width) {
    return std::holds_alternative<LinearOp>(op) && rows == 24 && width != miniature_width;
  };
  const RaceResult result = race_on(FaultyDevice({"sound", "planted"}, fault));
  EXPECT_THAT(result.picks.all(), IsEmpty());
  EXPECT_THAT(result.heats, Contains(Field(&Heat::fault, HasSubstr("first layer"))));
}

TEST(Tuner, ReportsAFailedAllocationAsALackOfRoom) {
  const FaultyDevice device({"planted"}, [](auto&&...) -> bool { throw std::bad_alloc(); });
  EXPECT_THROW(race_on(device), ResourceError);
}

TEST(Tuner, ReplacesAWrongDefault) {
  const RaceResult result = race_on(FaultyDevice({"planted", "sound"}, in_attention));
  EXPECT_THAT(result.picks.all(), ElementsAre(testing::Pair("kernel", "sound")));
}

/// A device with a choice for attention too, which notes the candidates that are tried.
class WatchedDevice : public FaultyDevice {
 public:
  WatchedDevice() : FaultyDevice({"sound", "other"}, {}) {}

  [[nodiscard]] std::vector<Choice> choices() const override {
    return {FaultyDevice::choices().front(), {"attention", "", {"a", "b"}, Course::long_decode}};
  }
  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               const StageOptions& options) const override {
    for (const Choice& choice : choices()) {
      tried[choice.name].insert(options.picks.get(choice));
    }
    return FaultyDevice::compile(program, ops, options);
  }

  mutable std::map<std::string, std::set<std::string>> tried;
};

/// Each candidate takes that long to compile, on a clock that nothing else moves.
class SlowCompiler : public WatchedDevice {
 public:
  explicit SlowCompiler(double seconds) : seconds_(seconds) {}

  [[nodiscard]] double compiling_seconds() const override {
    return seconds_ * static_cast<double>(tried["kernel"].size() + tried["attention"].size());
  }

 private:
  double seconds_;
};

TEST(Tuner, StopsTheClockWhileKernelsCompileButNotForEver) {
  const Model model = test::TinyModel().build();
  const auto last_choice_tried = [&](double seconds) {
    const SlowCompiler device(seconds);
    RaceRules rules = RaceRules::quick();
    rules.now = [&] {
      return std::chrono::steady_clock::time_point(
          std::chrono::seconds(static_cast<int>(device.compiling_seconds())));
    };
    std::ignore = Tuner(model.program, {}, {.device = &device, .ops = model.program.all()},
                        {.step_rows = 128, .stage = {.threads = {.decode = 1}}})
                      .run(rules);
    return device.tried["attention"];
  };
  EXPECT_THAT(last_choice_tried(20), ElementsAre("a", "b"));
  EXPECT_THAT(last_choice_tried(40), ElementsAre("a"));
}

TEST(Tuner, RacesOnlyWhatTheThreadsAndCacheFormatsBearOn) {
  const Model model = test::TinyModel().build();
  const test::TemporaryDirectory folder;
  const ProfileStore store(folder.path());
  const auto raced = [&](const StageOptions& stage) {
    const WatchedDevice device;
    const EngineOptions options{.step_rows = 128, .stage = stage};
    const Placement placement = place(model.program, device, {}, options, {.context = 128});
    std::ignore =
        Tuner(model.program, placement, placement.stages.front(), options).load_or_race(store);
    std::vector<std::string> names;
    for (const auto& [name, candidates] : device.tried) {
      if (candidates.size() > 1) {
        names.push_back(name);
      }
    }
    return names;
  };
  const CacheFormats small{WeightFormat::q8_0, WeightFormat::q8_0};
  EXPECT_THAT(raced({.threads = {.decode = 1}}), ElementsAre("attention", "kernel"));
  EXPECT_THAT(raced({.threads = {.decode = 2}}), IsEmpty());
  EXPECT_THAT(raced({.cache = small, .threads = {.decode = 1}}), ElementsAre("attention"));
  EXPECT_THAT(raced({.cache = small, .threads = {.decode = 2}}), IsEmpty());
}

/// Layers of one SiluConv and one Linear. The second starts with an n-gram table.
Program make_program_without_attention() {
  constexpr int width = 64;
  RandomWeights weights({}, width);
  Program program{{{"residual", width}, {"mixed", width}}};
  const auto add_product = [&] {
    program.ops.emplace_back(
        LinearOp{.input = 1,
                 .norm = weights.norm(width),
                 .projections = {{weights.matrix({width, width}, WeightFormat::q8_0)}},
                 .epilogue = Epilogue::add});
  };
  for (int layer = 0; layer < 4; ++layer) {
    const int begin = program.all().end;
    if (layer == 1) {
      program.ops.emplace_back(NgramOp{.table = weights.matrix({width, 7}, WeightFormat::q8_0),
                                       .multipliers = {3, 5},
                                       .heads = {{2, 0, 7}},
                                       .output = 1});
      add_product();
    }
    program.ops.emplace_back(SiluConvOp{.conv = weights.conv(width), .output = 1});
    add_product();
    program.layers.push_back({begin, program.all().end});
  }
  program.validate();
  return program;
}

TEST(Tuner, RacesAfterAnNgramTableAndLeavesOutAttentionThatAModelLacks) {
  const Program program = make_program_without_attention();
  EXPECT_THAT(sample_layers(program, program.all()),
              ElementsAre(Field(&OpRange::begin, program.layers[2].begin), testing::_));
  const WatchedDevice device;
  const Tuner tuner(program, {}, {.device = &device, .ops = program.all()}, {.step_rows = 128});
  EXPECT_THAT(tuner.run(RaceRules::quick()).heats,
              AllOf(Not(IsEmpty()), Each(Field(&Heat::fault, IsEmpty()))));
  EXPECT_THAT(device.tried["kernel"], ElementsAre("other", "sound"));
  EXPECT_THAT(device.tried["attention"], ElementsAre("a"));
}

/// The CPU as some driver shows it.
class Card : public FaultyDevice {
 public:
  Card(const std::string& name, const std::string& backend, Fault fault = {})
      : FaultyDevice({"planted"}, std::move(fault)),
        info_{name, backend, "Card", DeviceKind::gpu} {}

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] DeviceInfo& edit() { return info_; }

 private:
  DeviceInfo info_;
};

/// A fault that never shows, and takes far longer than a tiny layer does.
bool dawdle(const Op& op, int /*rows*/, int width) {
  if (std::holds_alternative<AttentionOp>(op) && width != miniature_width) {
    std::this_thread::sleep_for(std::chrono::milliseconds(60));
  }
  return false;
}

DeviceRace race_among(std::initializer_list<const Device*> devices) {
  return race_devices(test::TinyModel().build().program, devices, {.threads = {.decode = 1}});
}

TEST(DeviceRace, TakesTheCardsOfTheFasterDriverAndRacesTwinsOnce) {
  const Card slow_first("A0", "A", dawdle);
  const Card slow_second("A1", "A", dawdle);
  const Card first("B0", "B");
  const Card second("B1", "B");
  const DeviceRace race = race_among({&slow_first, &slow_second, &first, &second});
  EXPECT_THAT(race.winners, ElementsAre(&first, &second));
  EXPECT_THAT(race.heats, ElementsAre(Field(&Heat::candidate, "A0"), Field(&Heat::speed, 1)));
}

TEST(DeviceRace, UsesACardOnceThoughItsDriverListsItTwice) {
  std::array cards{Card("A0", "A"), Card("A1", "A"), Card("A2", "A")};
  auto& [first, again, second] = cards;
  first.edit().uuid = again.edit().uuid = std::string(32, 'a');
  second.edit().uuid = std::string(32, 'b');
  EXPECT_THAT(race_among({&first, &again, &second}).winners, ElementsAre(&first, &second));
}

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs.
TEST(DeviceRace, LeavesOutVulkanOnAnAdrenoPhoneAndOnHiddenCards) {
  const auto only_by_name = [](const std::string& backend, const char* description) {
    Card card(backend + "0", backend);
    card.edit().description = description;
    return !why_only_by_name(card).empty();
  };
  unsetenv("CUDA_VISIBLE_DEVICES");
  EXPECT_FALSE(only_by_name("Vulkan", "Adreno X1-85"));
  EXPECT_FALSE(only_by_name("Vulkan", "NVIDIA L4"));
  setenv("ANDROID_ROOT", "/system", 1);
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  EXPECT_TRUE(only_by_name("Vulkan", "Adreno (TM) 830"));
  EXPECT_TRUE(only_by_name("Vulkan", "NVIDIA L4"));
  EXPECT_FALSE(only_by_name("OpenCL", "QUALCOMM Adreno(TM) 830"));
  EXPECT_FALSE(only_by_name("Vulkan", "Mali-G720"));
  setenv("CUDA_VISIBLE_DEVICES", "1", 1);
  EXPECT_TRUE(only_by_name("Vulkan", "NVIDIA L4"));
  EXPECT_FALSE(only_by_name("OpenCL", "NVIDIA L4"));
  unsetenv("ANDROID_ROOT");
  unsetenv("CUDA_VISIBLE_DEVICES");
}
// NOLINTEND(concurrency-mt-unsafe)

TEST(DeviceRace, PrefersASlowCardToAWrongOne) {
  const Card wrong("A0", "A", in_attention);
  const Card slow("B0", "B", dawdle);
  const DeviceRace race = race_among({&wrong, &slow});
  EXPECT_THAT(race.winners, ElementsAre(&slow));
  EXPECT_THAT(race.heats.front().fault, HasSubstr("wrong answer in Attention"));
  EXPECT_TRUE(race.conclusive);
}

TEST(DeviceRace, IsNotFinalIfACardLacksMemory) {
  const Card full("A0", "A", [](auto&&...) -> bool { throw ResourceError("it is full"); });
  const Card hungry("B0", "B", [](auto&&...) -> bool { throw std::bad_alloc(); });
  const DeviceRace race = race_among({&full, &hungry});
  EXPECT_THAT(race.winners, IsEmpty());
  EXPECT_FALSE(race.conclusive);
}

}  // namespace
}  // namespace kamerton::tuner
