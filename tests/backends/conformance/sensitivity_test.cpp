// The conformance suite's tolerances must be tight enough to matter: a reference with one small
// fault planted in it has to fail every case that the fault touches.

#include <gtest/gtest.h>

#include <algorithm>
#include <list>

#include "backends/conformance/data.h"
#include "backends/conformance/suite.h"

namespace kamerton::conformance {
namespace {

/// Spoils an op, and returns whether it applied to it.
using Fault = std::function<bool(Op&)>;

class FaultyDevice final : public Device {
 public:
  explicit FaultyDevice(Fault fault) : fault_(std::move(fault)) {}

  [[nodiscard]] bool applied() const { return applied_; }

  [[nodiscard]] const DeviceInfo& info() const override { return sound_.info(); }
  [[nodiscard]] DeviceMemory memory() const override { return sound_.memory(); }
  [[nodiscard]] std::vector<Choice> choices() const override { return {}; }
  [[nodiscard]] DeviceRates measure_rates(const StageOptions& options) const override {
    return sound_.measure_rates(options);
  }
  [[nodiscard]] MemoryUse estimate(const Program& program, OpRange ops,
                                   const StageOptions& options) const override {
    return sound_.estimate(program, ops, options);
  }
  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               const StageOptions& options) const override {
    Program& spoiled = programs_.emplace_back(program);
    applied_ = std::ranges::any_of(spoiled.ops, fault_);
    return sound_.compile(spoiled, ops, options);
  }

 private:
  const Device& sound_ = *reference_variant().device;
  Fault fault_;
  mutable std::list<Program> programs_;
  mutable bool applied_ = false;
};

struct NamedFault {
  std::string name;
  Fault fault;
};

template <typename Kind>
NamedFault fault(std::string name, const std::function<bool(Kind&)>& spoil) {
  return {std::move(name), [spoil](Op& op) {
            auto* kind = std::get_if<Kind>(&op);
            return kind != nullptr && spoil(*kind);
          }};
}

void expect_caught(std::string_view group, const std::vector<NamedFault>& faults) {
  std::vector<int> applications(faults.size());
  for (const Case& test_case : all_cases(Size::small)) {
    if (test_case.group != group) {
      continue;
    }
    const Check check = test_case.prepare();
    EXPECT_NO_THROW(check(reference_variant())) << test_case.name;
    for (std::size_t index = 0; index < faults.size(); ++index) {
      const FaultyDevice device(faults[index].fault);
      try {
        check({&device});
        EXPECT_FALSE(device.applied()) << test_case.name << " misses " << faults[index].name;
      } catch (const Mismatch&) {
        ++applications[index];
      }
    }
  }
  EXPECT_EQ(std::ranges::count(applications, 0), 0);
}

/// Replaces a matrix with its exact values, after `edit` has changed them.
bool edit_weights(Tensor& tensor, const std::function<void(std::span<float>, int)>& edit) {
  std::vector<float> values = tensor.to_floats();
  const auto columns = static_cast<int>(tensor.columns());
  edit(values, columns);
  const std::vector<std::int64_t> shape = tensor.shape;
  tensor = make_tensor(values, columns);
  tensor.shape = shape;
  return true;
}

NamedFault weight_fault(std::string name, std::function<void(std::span<float>, int)> edit) {
  return fault<LinearOp>(std::move(name), [edit = std::move(edit)](LinearOp& op) {
    return edit_weights(op.projections.back().weights, edit);
  });
}

void drop_last_row(std::span<float> weights, int columns) {
  std::ranges::fill(weights.last(columns), 0);
}

void drop_last_column(std::span<float> weights, int columns) {
  for (std::size_t index = columns - 1; index < weights.size(); index += columns) {
    weights[index] = 0;
  }
}

void negate_last_group(std::span<float> weights, int /*columns*/) {
  std::ranges::transform(weights.last(32), weights.last(32).begin(), std::negate());
}

bool drop_bias(LinearOp& op) {
  return !std::exchange(op.projections.back().bias, {}).empty();
}

bool shrink_epsilon(LinearOp& op) {
  return op.norm && std::exchange(op.norm->epsilon, 1e-9F) > 0;
}

bool swap_nonlinearity(LinearOp& op) {
  const bool silu = op.nonlinearity == Nonlinearity::silu;
  op.nonlinearity = silu ? Nonlinearity::gelu : Nonlinearity::silu;
  return op.epilogue == Epilogue::gate || op.epilogue == Epilogue::activate;
}

TEST(Sensitivity, Linear) {
  expect_caught("Linear", {
                              weight_fault("a row", drop_last_row),
                              weight_fault("a column", drop_last_column),
                              weight_fault("a group of one row", negate_last_group),
                              fault<LinearOp>("the bias", drop_bias),
                              fault<LinearOp>("epsilon", shrink_epsilon),
                              fault<LinearOp>("the nonlinearity", swap_nonlinearity),
                          });
}

bool change_scale(AttentionOp& op) {
  op.heads.scale *= 1.05F;
  return true;
}

bool change_one_frequency(AttentionOp& op) {
  if (op.heads.rope.frequencies.empty()) {
    return false;
  }
  op.heads.rope.frequencies[op.heads.rope.frequencies.size() / 4] *= 1.02F;
  return true;
}

bool drop_magnitude(AttentionOp& op) {
  return std::exchange(op.heads.rope.magnitude, 1) != 1;
}

bool swap_norms(AttentionOp& op) {
  std::swap(op.heads.query_norm, op.heads.key_norm);
  return op.heads.query_norm.has_value();
}

bool drop_offset(AttentionOp& op) {
  return std::exchange(op.heads.rope.offset, 0) != 0;
}

bool drop_spans(AttentionOp& op) {
  return op.indexed() != nullptr && std::exchange(op.mask, CausalMask{}).index() != 0;
}

bool drop_axes(AttentionOp& op) {
  return !std::exchange(op.heads.rope.axes, {}).empty();
}

bool drop_images(AttentionOp& op) {
  return op.sees_media_both_ways() &&
         std::exchange(std::get<CausalMask>(op.mask).media_both_ways, false);
}

TEST(Sensitivity, Attention) {
  expect_caught(
      "Attention",
      {fault<AttentionOp>("the scale", change_scale),
       fault<AttentionOp>("a frequency", change_one_frequency),
       fault<AttentionOp>("the magnitude", drop_magnitude),
       fault<AttentionOp>("swapped norms", swap_norms),
       fault<AttentionOp>("the offset", drop_offset), fault<AttentionOp>("the spans", drop_spans),
       fault<AttentionOp>("the axes", drop_axes), fault<AttentionOp>("the images", drop_images),
       fault<AttentionOp>("a wider window",
                          [](AttentionOp& op) {
                            if (op.window() > 0) {
                              op.mask = CausalMask{op.window() + 1, op.sees_media_both_ways()};
                            }
                            return op.window() > 0;
                          }),
       fault<AttentionOp>("a longer reach",
                          [](AttentionOp& op) {
                            if (op.reach() > 0) {
                              op.mask = BidirectionalMask{op.reach() + 1};
                            }
                            return op.reach() > 0;
                          }),
       fault<AttentionOp>("a causal mask", [](AttentionOp& op) {
         if (!op.bidirectional()) {
           return false;
         }
         op.mask = CausalMask{};
         return true;
       })});
}

/// Multiplies one number of an op, which `find` picks, by `factor`.
template <typename Kind>
NamedFault scaled(std::string name, float factor, float& (*find)(Kind&)) {
  return fault<Kind>(std::move(name), [=](Kind& op) {
    find(op) *= factor;
    return true;
  });
}

TEST(Sensitivity, Media) {
  expect_caught("Splice",
                {fault<SpliceOp>("the sum",
                                 [](SpliceOp& op) { return std::exchange(op.accumulates, false); }),
                 fault<SpliceOp>("the columns", [](SpliceOp& op) {
                   return std::exchange(op.source.first, 0) > 0;
                 })});
  expect_caught("Gather", {fault<GatherOp>("an entry", [](GatherOp& op) {
                  return edit_weights(op.table, drop_last_row);
                })});
  expect_caught("Pointwise", {fault<PointwiseOp>("the bounds",
                                                 [](PointwiseOp& op) {
                                                   op.high.clear();
                                                   return !std::exchange(op.low, {}).empty();
                                                 }),
                              fault<PointwiseOp>("the gate", [](PointwiseOp& op) {
                                return op.gate &&
                                       std::exchange(op.gate, op.gate == Nonlinearity::gelu
                                                                  ? Nonlinearity::gelu_erf
                                                                  : Nonlinearity::gelu);
                              })});
  expect_caught("Tower", {fault<AttentionOp>("the axes", drop_axes)});
}

TEST(Sensitivity, Norm) {
  expect_caught(
      "Norm",
      {scaled<NormOp>("epsilon", 1.1F, [](NormOp& op) -> float& { return op.norm.epsilon; }),
       fault<NormOp>("the stretches",
                     [](NormOp& op) { return std::exchange(op.stretches, 1) > 1; }),
       fault<NormOp>("the mean", [](NormOp& op) { return std::exchange(op.centered, false); })});
}

TEST(Sensitivity, Route) {
  expect_caught(
      "Route",
      {scaled<RouteOp>("the scale", 1.001F, [](RouteOp& op) -> float& { return op.scale; }),
       fault<RouteOp>("the groups",
                      [](RouteOp& op) { return std::exchange(op.groups, {}).count > 1; }),
       fault<RouteOp>("a group's score",
                      [](RouteOp& op) {
                        op.groups.summed = 3 - op.groups.summed;
                        return op.groups.count > 1;
                      }),
       fault<RouteOp>("the bias",
                      [](RouteOp& op) { return !std::exchange(op.choice_bias, {}).empty(); })});
}

TEST(Sensitivity, Experts) {
  expect_caught(
      "Experts",
      {fault<ExpertsOp>("epsilon",
                        [](ExpertsOp& op) { return op.norm && (op.norm->epsilon *= 2) > 0; }),
       fault<ExpertsOp>("the square",
                        [](ExpertsOp& op) {
                          return std::exchange(op.nonlinearity,
                                               op.gated() ? op.nonlinearity : Nonlinearity::gelu) ==
                                 Nonlinearity::squared_relu;
                        }),
       fault<ExpertsOp>("a hidden column",
                        [](ExpertsOp& op) {
                          return op.down.columns() < 100 && edit_weights(op.down, drop_last_column);
                        }),
       fault<ExpertsOp>("the shared expert",
                        [](ExpertsOp& op) { return std::exchange(op.shared, {}).has_value(); })});
}

TEST(Sensitivity, ShortConv) {
  expect_caught(
      "ShortConv",
      {scaled<ShortConvOp>("a tap", 1.01F,
                           [](ShortConvOp& op) -> float& { return op.conv.weights.front(); }),
       fault<ShortConvOp>("a causal window",
                          [](ShortConvOp& op) { return std::exchange(op.centered, false); })});
}

TEST(Sensitivity, DeltaNet) {
  expect_caught(
      "DeltaNet",
      {scaled<DeltaNetOp>("a tap", 0.5F,
                          [](DeltaNetOp& op) -> float& { return op.conv.weights.back(); }),
       scaled<DeltaNetOp>("the keys' epsilon", 3,
                          [](DeltaNetOp& op) -> float& { return op.l2_epsilon; }),
       fault<DeltaNetOp>("the gates",
                         [](DeltaNetOp& op) { return std::exchange(op.sigmoid_gates, false); }),
       fault<DeltaNetOp>("the decay", [](DeltaNetOp& op) {
         op.decay_rate.front() -= 0.02F;
         return op.decay_rate.front() > -1;
       })});
}

TEST(Sensitivity, LatentAttention) {
  using Latent = LatentAttentionOp;
  expect_caught(
      "LatentAttention",
      {scaled<Latent>("the scale", 1.1F, [](Latent& op) -> float& { return op.scale; }),
       scaled<Latent>("a frequency", 1.02F,
                      [](Latent& op) -> float& { return op.rope.frequencies[2]; }),
       scaled<Latent>("a norm's weight", 1.2F,
                      [](Latent& op) -> float& { return op.norm.weight.back(); }),
       fault<Latent>("the growth",
                     [](Latent& op) { return std::exchange(op.growth.rate, 0) != 0; }),
       fault<Latent>("a column of the keys",
                     [](Latent& op) { return edit_weights(op.key_up, drop_last_column); }),
       fault<Latent>("a row of the values",
                     [](Latent& op) { return edit_weights(op.value_up, drop_last_row); })});
}

TEST(Sensitivity, Index) {
  expect_caught("Index",
                {scaled<IndexOp>("a frequency", 1.02F,
                                 [](IndexOp& op) -> float& { return op.rope.frequencies[2]; }),
                 scaled<IndexOp>("a key's weight", 1.2F,
                                 [](IndexOp& op) -> float& { return op.key_norm.weight.back(); }),
                 scaled<IndexOp>("a query's weight", -1,
                                 [](IndexOp& op) -> float& { return op.query_norm.weight.back(); }),
                 fault<IndexOp>("shorter spans", [](IndexOp& op) {
                   return op.span_tokens > 1 && (op.span_tokens /= 2) > 0;
                 })});
}

TEST(Sensitivity, SiluConv) {
  expect_caught(
      "SiluConv",
      {scaled<SiluConvOp>("a tap", 1.01F,
                          [](SiluConvOp& op) -> float& { return op.conv.weights.front(); }),
       fault<SiluConvOp>("the bias",
                         [](SiluConvOp& op) { return !std::exchange(op.bias, {}).empty(); }),
       fault<SiluConvOp>("the columns",
                         [](SiluConvOp& op) { return std::exchange(op.input.first, 0) > 0; })});
}

TEST(Sensitivity, Scan) {
  expect_caught("Scan", {scaled<ScanOp>("a time bias", 1.1F,
                                        [](ScanOp& op) -> float& { return op.time_bias.front(); }),
                         fault<ScanOp>("a skip weight",
                                       [](ScanOp& op) {
                                         op.skip.back() += 0.5F;
                                         return true;
                                       }),
                         fault<ScanOp>("the decay", [](ScanOp& op) {
                           op.decay_rate.front() = op.decay_rate.front() * 1.2F - 0.03F;
                           return true;
                         })});
}

TEST(Sensitivity, Ngram) {
  expect_caught("Ngram",
                {fault<NgramOp>("the separator", [](NgramOp& op) { return ++op.separator > 0; }),
                 fault<NgramOp>("a multiplier's high bit", [](NgramOp& op) {
                   op.multipliers.back() ^= std::uint64_t{1} << 63U;
                   return true;
                 })});
}

TEST(Sensitivity, Hadamard) {
  expect_caught(
      "Hadamard",
      {fault<HadamardOp>("smaller blocks",
                         [](HadamardOp& op) { return op.block > 1 && (op.block /= 2) > 0; }),
       fault<HadamardOp>("epsilon",
                         [](HadamardOp& op) { return op.norm && (op.norm->epsilon *= 1.1F) > 0; }),
       fault<HadamardOp>(
           "a factor",
           [](HadamardOp& op) { return !op.before.empty() && (op.before.back() += 0.01F) != 0; }),
       fault<HadamardOp>("the sources",
                         [](HadamardOp& op) { return !std::exchange(op.sources, {}).empty(); })});
}

TEST(Sensitivity, Streams) {
  expect_caught("Mix", {fault<MixOp>("swapped inputs", [](MixOp& op) {
                  std::swap(op.input, op.gates);
                  return true;
                })});
  expect_caught(
      "Spread",
      {fault<SpreadOp>("a weight",
                       [](SpreadOp& op) {
                         auto* learned = std::get_if<LearnedShares>(&op.shares);
                         return learned != nullptr && (learned->weights.back() += 0.01F) != 0;
                       }),
       fault<SpreadOp>("the shares",
                       [](SpreadOp& op) { return std::exchange(op.shares, {}).index() > 0; }),
       fault<SpreadOp>("the sum",
                       [](SpreadOp& op) { return std::exchange(op.accumulates, false); })});
}

/// Scales the first product that adds to the residual, if its weights have that format.
NamedFault gain_fault(std::string name, WeightFormat format, float gain) {
  return fault<LinearOp>(std::move(name), [=](LinearOp& op) {
    Tensor& weights = op.projections.front().weights;
    return op.epilogue == Epilogue::add && weights.format == format &&
           edit_weights(weights, [=](std::span<float> values, int /*columns*/) {
             std::ranges::for_each(values, [=](float& value) { value *= gain; });
           });
  });
}

TEST(Sensitivity, Encoder) {
  // The bound for summing in halves would let the first pass.
  expect_caught("Encoder", {gain_fault("2% of an F16 product", WeightFormat::f16, 1.02F),
                            gain_fault("15% of a Q8_0 product", WeightFormat::q8_0, 1.15F),
                            fault<LinearOp>("the bias", drop_bias)});
}

TEST(Sensitivity, Select) {
  expect_caught("Select", {fault<SelectOp>("the soft cap", [](SelectOp& op) {
                  op.soft_cap *= 1.01F;
                  return op.soft_cap != 0;
                })});
}

bool negate_last_head(LatentAttentionOp& op) {
  return edit_weights(op.key_up, [&](std::span<float> weights, int /*columns*/) {
    const std::span<float> head = weights.last(weights.size() / op.heads());
    std::ranges::transform(head, head.begin(), std::negate());
  });
}

/// The last row of the first mixer's input that ends with values or steps.
bool drop_significant_row(LinearOp& op) {
  return op.projections.size() > 2 && edit_weights(op.projections.back().weights, drop_last_row);
}

TEST(Sensitivity, Model) {
  expect_caught(
      "Model",
      {fault<LinearOp>("a row", drop_significant_row),
       fault<AttentionOp>("RoPE's pairing",
                          [](AttentionOp& op) {
                            op.heads.rope.pairing = RopePairing::adjacent;
                            return true;
                          }),
       fault<LatentAttentionOp>("a head's keys", negate_last_head),
       fault<SpreadOp>("the shares",
                       [](SpreadOp& op) { return std::exchange(op.shares, {}).index() > 0; }),
       fault<NgramOp>("a multiplier",
                      [](NgramOp& op) { return (op.multipliers.back() += 2) > 0; })});
}

}  // namespace
}  // namespace kamerton::conformance
