// The module's code over the double of XRT. tests/e2e/test_npu.py has the faults.

#include "backends/xdna/npu.h"

#include <gmock/gmock.h>

#include <cmath>
#include <deque>
#include <numeric>

#include "backends/conformance/data.h"
#include "backends/conformance/suite.h"
#include "backends/cpu/device.h"
#include "backends/offload_request.h"
#include "backends/xdna/kernel.h"
#include "support/files.h"

namespace kamerton::xdna {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

/// No two sides are alike, so that one cannot pass for another.
Design make_design(const test::TemporaryDirectory& folder, Element element) {
  const char* type = element == Element::int8 ? "i8" : "bf16";
  return {.xclbin = folder.write("xclbin", fmt::format("xclbin2 MLIR_AIE {} 128 192 96 1", type)),
          .instructions = {128, 192, 96},
          .element = element,
          .tokens = 128,
          .columns = 192,
          .rows = 96,
          .budget = 1 << 30,
          .timeout = std::chrono::seconds(1)};
}

/// The CPU, with a program's ops as one layer, which the NPU takes for batches of any size.
class AllOffloaded final : public Device {
 public:
  explicit AllOffloaded(const Design& design)
      : cpu_(cpu::make_device(cpu::usable_instruction_sets(), [=] { return open_npu(design); })) {}

  [[nodiscard]] bool npu_works() const {
    return dynamic_cast<const Offloading&>(*cpu_).offload() != nullptr;
  }
  [[nodiscard]] const DeviceInfo& info() const override { return cpu_->info(); }
  [[nodiscard]] DeviceMemory memory() const override { return cpu_->memory(); }
  [[nodiscard]] std::vector<Choice> choices() const override { return {}; }
  [[nodiscard]] DeviceRates measure_rates(const StageOptions& /*options*/) const override {
    return {};
  }
  [[nodiscard]] MemoryUse estimate(const Program& program, OpRange ops,
                                   const StageOptions& options) const override {
    return cpu_->estimate(program, ops, options);
  }
  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               const StageOptions& options) const override {
    programs_.emplace_back(program).layers = {program.all()};
    StageOptions changed = options;
    changed.picks.set(OffloadRequest::layers_pick, "1");
    changed.picks.set(OffloadRequest::min_tokens_pick, "1");
    testing::internal::CaptureStderr();
    std::unique_ptr<Stage> stage = cpu_->compile(programs_.back(), ops, changed);
    // A product with factors stays on the CPU.
    const bool offloads = !std::get<LinearOp>(program.ops.front()).factors;
    EXPECT_THAT(testing::internal::GetCapturedStderr(),
                HasSubstr(offloads ? "offloaded 1 layers" : "offloaded 0 layers"));
    return stage;
  }

 private:
  std::unique_ptr<Device> cpu_;
  mutable std::deque<Program> programs_;
};

TEST(Npu, ABFloat16DesignConformsInEveryFormatAndEpilogue) {
  const test::TemporaryDirectory folder;
  const AllOffloaded device(make_design(folder, Element::bfloat16));
  std::vector<conformance::Case> cases;
  conformance::add_linear_cases(cases, conformance::Size::small);
  ASSERT_FALSE(cases.empty());
  for (const conformance::Case& test_case : cases) {
    EXPECT_NO_THROW(test_case.prepare()({&device})) << test_case.name;
  }
  EXPECT_TRUE(device.npu_works());
}

class Products : public testing::TestWithParam<Element> {
 protected:
  [[nodiscard]] std::vector<float> multiply(std::span<const float> input) const {
    std::vector<float> output(input.size() / width * (first_.rows() + second_.rows()), NAN);
    npu_->load({{&first_, &second_}}, 2)->multiply(input, output);
    return output;
  }

  /// The error of the worst token's sums, relative to their length.
  [[nodiscard]] double worst_error(std::span<const float> input) const {
    std::vector<float> weights = first_.to_floats();
    conformance::append(weights, second_.to_floats());
    const std::vector<float> output = multiply(input);
    const float* sum = output.data();
    double worst = 0;
    for (std::size_t token = 0; token < input.size(); token += width) {
      double errors = 0;
      double squares = 0;
      for (std::size_t row = 0; row < weights.size(); row += width) {
        const float* values = &input[token];
        const double expected = std::inner_product(values, values + width, &weights[row], 0.0);
        errors += std::pow(*sum++ - expected, 2);
        squares += expected * expected;
      }
      EXPECT_FALSE(std::isnan(errors));
      worst = std::max(worst, std::sqrt(errors / squares));
    }
    return worst;
  }

  /// Rounding both factors leaves about 1% in int8, and 0.25% in bfloat16.
  static double limit() { return GetParam() == Element::int8 ? 0.015 : 0.004; }

  static constexpr std::size_t width = 256;
  test::TemporaryDirectory folder_;
  std::unique_ptr<MatrixOffload> npu_ = open_npu(make_design(folder_, GetParam()));
  conformance::Random random_;
  Tensor first_ = random_.matrix(WeightFormat::q4_k, 131, width);
  Tensor second_ = random_.matrix(WeightFormat::f16, 62, width);
};

TEST_P(Products, CoverBatchesAroundTheEdgesOfTiles) {
  for (const int tokens : {1, 2, 127, 128, 129, 257}) {
    EXPECT_LT(worst_error(random_.values(tokens * width)), limit()) << tokens;
  }
}

TEST_P(Products, KeepTheSmallInputsBesideALargeOne) {
  // The weights ignore the large input, so the sums are what is left of the others.
  std::vector<float> weights = random_.values(96 * width);
  std::vector<float> input = random_.values(16 * width);
  for (std::size_t first = 0; first < weights.size(); first += width) {
    weights[first] = 0;
    input[first % input.size()] = 30;
  }
  first_ = second_ = conformance::make_tensor(weights, width);
  // One scale without a rotation would leave 30 / 127 / sqrt(12), which is 7%.
  EXPECT_LT(worst_error(input), 2 * limit());
}

TEST_P(Products, KeepZerosAndNotANumberToTheirTokens) {
  std::vector<float> input = random_.values(3 * width);
  std::fill_n(input.begin(), width, 0.0F);
  input[width] = NAN;
  const std::vector<float> output = multiply(input);
  const std::size_t rows = output.size() / 3;
  for (std::size_t row = 0; row < rows; ++row) {
    EXPECT_EQ(output[row], 0);
    EXPECT_TRUE(std::isnan(output[rows + row]));
    EXPECT_TRUE(std::isfinite(output[2 * rows + row]));
  }
}

INSTANTIATE_TEST_SUITE_P(Npu, Products, testing::Values(Element::int8, Element::bfloat16));

/// The other tests prove nothing unless these mistakes fail.
class Double : public testing::Test {
 protected:
  void run(const Buffer& inputs, const Buffer& weights) {
    kernel_.start(inputs, weights, sums_);
    kernel_.wait();
  }

  static auto breaks(const char* rule) { return ThrowsMessage<DeviceError>(HasSubstr(rule)); }

  test::TemporaryDirectory folder_;
  Design design_ = make_design(folder_, Element::int8);
  Kernel kernel_{design_};
  Buffer inputs_ = kernel_.allocate(Operand::inputs);
  Buffer weights_ = kernel_.allocate(Operand::weights);
  Buffer sums_ = kernel_.allocate(Operand::sums);
};

TEST_F(Double, NeedsASyncEachWay) {
  inputs_.bytes()[0] = std::byte{2};
  weights_.bytes()[0] = std::byte{3};
  weights_.send();
  EXPECT_THAT([&] { run(inputs_, weights_); }, breaks("synced before a run"));
  inputs_.send();
  run(inputs_, weights_);
  EXPECT_EQ(sums_.bytes()[0], std::byte{0});
  sums_.fetch(sizeof(std::int32_t));
  EXPECT_EQ(sums_.bytes()[0], std::byte{6});
}

TEST_F(Double, GuardsTheBuffersOfARun) {
  kernel_.start(inputs_, weights_, sums_);
  EXPECT_THAT([&] { sums_.fetch(1); }, breaks("not synced during its run"));
  inputs_.bytes()[0] = std::byte{1};
  EXPECT_THAT([&] { kernel_.wait(); }, breaks("left alone during it"));
}

TEST_F(Double, GivesEachQueuedRunItsOwnSums) {
  kernel_.start(inputs_, weights_, sums_);
  kernel_.start(inputs_, weights_, kernel_.allocate(Operand::sums));
  EXPECT_THAT([&] { kernel_.start(inputs_, weights_, sums_); }, breaks("its own C"));
}

TEST_F(Double, EnforcesOrderAndShapes) {
  EXPECT_THAT([&] { run(weights_, inputs_); }, breaks("its argument's group"));
  design_.tokens *= 2;
  EXPECT_THAT([&] { run(kernel_.allocate(Operand::inputs), weights_); }, breaks("design's shape"));
}

}  // namespace
}  // namespace kamerton::xdna
