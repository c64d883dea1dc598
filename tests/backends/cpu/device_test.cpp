#include "backends/cpu/device.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "backends/conformance/compare.h"
#include "backends/conformance/data.h"
#include "backends/conformance/suite.h"
#include "backends/cpu/kernels/kernels.h"

namespace kamerton::cpu {

namespace emulated_amx {
Kernels kernels();
}

namespace {

using conformance::Size;

/// The CPU, whatever thread counts its callers ask for.
class WithThreads final : public Device {
 public:
  explicit WithThreads(ThreadOptions threads) : threads_(std::move(threads)) {}

  [[nodiscard]] const DeviceInfo& info() const override { return cpu_->info(); }
  [[nodiscard]] DeviceMemory memory() const override { return cpu_->memory(); }
  [[nodiscard]] std::vector<Choice> choices() const override { return cpu_->choices(); }
  [[nodiscard]] DeviceRates measure_rates(const StageOptions& options) const override {
    return cpu_->measure_rates(changed(options));
  }
  [[nodiscard]] MemoryUse estimate(const Program& program, OpRange ops,
                                   const StageOptions& options) const override {
    return cpu_->estimate(program, ops, changed(options));
  }
  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               const StageOptions& options) const override {
    return cpu_->compile(program, ops, changed(options));
  }

 private:
  [[nodiscard]] StageOptions changed(StageOptions options) const {
    options.threads = threads_;
    return options;
  }

  std::unique_ptr<Device> cpu_ = make_device();
  ThreadOptions threads_;
};

void expect_conformance(const Device& device, const std::vector<conformance::Case>& cases) {
  ASSERT_FALSE(cases.empty());
  for (const conformance::Case& test_case : cases) {
    EXPECT_NO_THROW(test_case.prepare()({&device})) << test_case.group << "." << test_case.name;
  }
}

/// A table that is embedded and then multiplied by, as in a model with tied weights.
Program tied_program(WeightFormat format, int rows, int columns) {
  const Tensor table = conformance::Random().matrix(format, rows, columns);
  return {{{"hidden", columns}, {"logits", rows}},
          {EmbedOp{.table = table, .output = 0},
           LinearOp{.input = 0, .projections = {{table}}, .output = 1}}};
}

TEST(CpuDevice, TheAmxKernelConformsOnEmulatedTiles) {
  std::vector<conformance::Case> cases;
  conformance::add_linear_cases(cases, Size::small);
  conformance::add_model_cases(cases, Size::small);
  expect_conformance(*make_device({{"amx", emulated_amx::kernels}}), cases);
}

TEST(CpuDevice, ConformsOnOneThread) {
  expect_conformance(WithThreads({.decode = 1}), conformance::all_cases(Size::small));
}

TEST(CpuDevice, ConformsOnManyPinnedThreads) {
  expect_conformance(WithThreads({.decode = 7, .prefill = 13, .strict = true}),
                     conformance::all_cases(Size::small));
}

// The conformance suite's batches are too small to be split in most of these ways.
TEST(CpuDevice, ProductsDoNotDependOnHowTheWorkIsSplit) {
  constexpr int rows = 259;
  constexpr int width = 1056;
  conformance::Random random;
  const std::vector<float> input = random.values(rows * width, 1);
  const Projection first{random.matrix(WeightFormat::q8_0, 700, width), random.values(700, 1)};
  const Projection second{random.matrix(WeightFormat::q4_1, 700, width)};
  const std::unique_ptr<Device> device = make_device();
  for (const auto& [epilogue, outputs] :
       {std::pair{Epilogue::store, 1400}, {Epilogue::gate, 700}}) {
    const Program program{
        {{"input", width}, {"output", outputs}},
        {LinearOp{.projections = {first, second}, .epilogue = epilogue, .output = 1}}};
    for (const InstructionSet& set : usable_instruction_sets()) {
      const auto run = [&](int threads, const char* bands, const char* tokens) {
        StageOptions options = conformance::options_for_rows(rows);
        options.threads.decode = threads;
        options.picks.set("cpu.isa", std::string(set.name));
        options.picks.set("cpu.task_bands", bands);
        options.picks.set("cpu.task_tokens", tokens);
        const std::unique_ptr<Stage> stage = device->compile(program, program.all(), options);
        stage->write(0, input);
        conformance::run_rows(*stage, rows);
        return conformance::read_rows(*stage, 1, rows, program.activations[1].width);
      };
      const std::vector<float> plain = run(1, "1", "512");
      EXPECT_TRUE(run(1, "8", "512") == plain) << set.name;
      EXPECT_TRUE(run(2, "4", "128") == plain) << set.name;
      EXPECT_TRUE(run(16, "2", "256") == plain) << set.name;
    }
  }
}

/// Runs a program from activation 0 to activation 1 on texts of these lengths.
std::vector<float> run_texts(const Device& device, const Program& program, StageOptions options,
                             std::span<const int> lengths, std::span<const float> input) {
  std::vector<Segment> segments;
  int rows = 0;
  for (const int length : lengths) {
    segments.push_back({.first_row = rows, .rows = length});
    rows += length;
  }
  options.limits = {.rows = rows, .segments = static_cast<int>(lengths.size()), .context = rows};
  const std::unique_ptr<Stage> stage = device.compile(program, program.all(), options);
  stage->write(0, input);
  stage->run({.segments = segments});
  return conformance::read_rows(*stage, 1, rows, program.activations[1].width);
}

TEST(CpuDevice, AddsBackWhatItRoundsOffTheShortTextsOfAnEmbeddingModel) {
  constexpr std::size_t width = 288;
  // The short ones are more than a padded group, and lie on both sides of the threads' ranges.
  constexpr std::array lengths{3, 100, 11, 11, 11, 11, 12, 1, 140, 7};
  conformance::Random random;
  Program program{
      {{"input", width}, {"output", width}},
      {LinearOp{.projections = {{random.matrix(WeightFormat::q8_0, width, width)}}, .output = 1}}};
  program.entry_points = {{.ops = program.all(), .yield = EntryPoint::Yield::rows, .output = 1}};
  const std::vector<float> input = random.values(307 * width);
  const std::vector<float> exact =
      run_texts(*conformance::reference_variant().device, program, {}, lengths, input);
  std::vector<InstructionSet> sets = usable_instruction_sets();
  sets.push_back({"amx", emulated_amx::kernels});
  for (const InstructionSet& set : sets) {
    std::vector<float> errors =
        run_texts(*make_device({set}), program, {.threads = {.decode = 3}}, lengths, input);
    std::ranges::transform(errors, exact, errors.begin(), std::minus());
    for (std::size_t first = 0; const int length : lengths) {
      // AMX also rounds the weights, which no pass adds back.
      const bool refined = length < 12 && set.name != "amx";
      EXPECT_LT(conformance::root_mean_square(std::span(errors).subspan(first, length * width)),
                (refined ? 0.05 : 3) * conformance::eight_bit_noise)
          << set.name << ", " << length << " tokens";
      first += length * width;
    }
  }
}

// The conformance suite allows for rounding to 8 bits, which would hide a poor fit.
TEST(CpuDevice, ComputesTheExactGeluToSinglePrecision) {
  constexpr int width = 80;
  constexpr std::array rows{100};
  std::vector<float> identity(std::size_t{width} * width);
  std::vector<float> input(std::size_t{width} * rows[0]);
  for (std::size_t index = 0; index < input.size(); ++index) {
    identity[index % width * (width + 1)] = 1;
    input[index] = (static_cast<float>(index) - 4000) / 400;
  }
  const Program program{{{"input", width}, {"output", width}},
                        {LinearOp{.projections = {{conformance::make_tensor(identity, width)}},
                                  .epilogue = Epilogue::activate,
                                  .nonlinearity = Nonlinearity::gelu_erf,
                                  .output = 1}}};
  for (const InstructionSet& set : usable_instruction_sets()) {
    const std::vector<float> output = run_texts(*make_device({set}), program, {}, rows, input);
    for (std::size_t index = 0; index < input.size(); ++index) {
      const double x = input[index];
      const double exact = x / 2 * std::erfc(-x / std::numbers::sqrt2);
      ASSERT_NEAR(output[index], exact, 3e-7 + 0x1p-23 * std::abs(exact)) << set.name << " " << x;
    }
  }
}

TEST(CpuDevice, CountsNoMemoryForAnNgramTable) {
  const Program program{{{"output", 2 * 32}},
                        {conformance::Random().ngram(WeightFormat::q8_0, 32, 2)}};
  StageOptions options = conformance::options_for_rows(1);
  options.copy_weights = true;
  EXPECT_EQ(make_device()->estimate(program, program.all(), options).weights, 0);
}

TEST(CpuDevice, HoldsTiedWeightsOnceAndNoLargerThanInTheFile) {
  const std::unique_ptr<Device> device = make_device();
  for (const FormatInfo& info : weight_formats()) {
    const Program program = tied_program(info.format, 128, 256);
    EXPECT_EQ(device->estimate(program, program.all(), conformance::options_for_rows(1)).weights,
              packed_bytes(info.held_as, std::size_t{128} * 256))
        << info.name;
  }
}

TEST(CpuDevice, RefusesMoreMemoryThanTheMachineHasButGivesNoneToAnUnusedActivation) {
  Program program = tied_program(WeightFormat::q4_0, 64, 256);
  const auto vast = static_cast<ActivationId>(program.activations.size());
  program.activations.push_back({"vast", 1 << 30});
  const StageOptions options = conformance::options_for_rows(1 << 16);
  EXPECT_LT(make_device()->estimate(program, program.all(), options).total(), 1U << 30U);
  program.ops.emplace_back(UnfoldOp{.output = vast});
  EXPECT_THROW((void)make_device()->compile(program, program.all(), options), ResourceError);
}

TEST(CpuDevice, AlwaysOffersThePortableKernels) {
  const std::vector<Choice> choices = make_device()->choices();
  const auto choice = std::ranges::find(choices, "cpu.isa", &Choice::name);
  ASSERT_NE(choice, choices.end());
  EXPECT_EQ(choice->candidates.back(), "portable");
}

}  // namespace
}  // namespace kamerton::cpu
