// Route and Experts, each by itself.

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "backends/conformance/data.h"
#include "backends/conformance/stock_trial.h"

namespace kamerton::conformance {
namespace {

using enum WeightFormat;

enum : ActivationId { residual_id, route_id, shared_id, output_id };

struct RouteShape {
  int width = 0;
  int experts = 0;
  int used = 0;
  RouteScores scores = RouteScores::softmax;
  std::optional<float> sum_epsilon;
  bool shared = false;
  float scale = 1;
  bool ties = false;
  bool bias = false;
  bool expert_scales = false;
  bool norm = true;
  RouteGroups groups;
  Size size = Size::full;
};

/// Each expert reads one of five columns, so many logits are equal however they are summed.
Tensor tying_router(Random& random, int experts, int width) {
  std::vector<float> weights(static_cast<std::size_t>(experts) * width);
  for (int expert = 0; expert < experts; ++expert) {
    weights[expert * width + random.below(5) * 7] = 1;
  }
  return make_tensor(weights, width);
}

StockTrial route_trial(const RouteOp& op, std::vector<float> inputs) {
  const auto width = static_cast<int>(op.router.columns());
  StockTrial trial{.program = {{{"input", width}, {"route", 2 * op.used + 1}}, {op}},
                   .stock = static_cast<int>(std::ssize(inputs) / width),
                   .output = route_id};
  trial.inputs[residual_id] = std::move(inputs);
  trial.inputs[route_id].assign(static_cast<std::size_t>(trial.stock) * (2 * op.used + 1),
                                not_a_number);
  trial.ask_reference();
  return trial;
}

/// Whether the best `count` either tie, or stand too far apart for float sums to reorder them.
bool are_clearly_ordered(std::vector<float> ranks, int count) {
  std::ranges::sort(ranks, std::greater());
  for (int slot = 1; slot <= count && slot < std::ssize(ranks); ++slot) {
    const float gap = ranks[slot - 1] - ranks[slot];
    if (gap != 0 && gap < 1e-4F * std::abs(ranks[slot])) {
      return false;
    }
  }
  return true;
}

/// The score for choosing of each expert in the groups that the op uses, and 0 for the others.
std::vector<float> ranks_of(RouteOp op, const std::vector<float>& input) {
  std::vector<float> ranks(op.router.rows());
  op.used = static_cast<int>(ranks.size()) / op.groups.count * op.groups.used;
  op.sum_epsilon.reset();
  op.scale = 1;
  op.expert_scales.clear();
  const std::vector<float> route = route_trial(op, input).expected.values;
  for (int slot = 0; slot < op.used; ++slot) {
    const auto expert = static_cast<int>(route[slot]);
    ranks[expert] = route[op.used + slot] + (op.choice_bias.empty() ? 0 : op.choice_bias[expert]);
  }
  return ranks;
}

bool is_clear_choice(const RouteOp& op, const std::vector<float>& input) {
  RouteOp ungrouped = op;
  ungrouped.groups = {};
  std::vector<float> ranks = ranks_of(ungrouped, input);
  std::vector<float> group_ranks;
  const auto size = std::ssize(ranks) / op.groups.count;
  for (auto group = ranks.begin(); op.groups.count > 1 && group != ranks.end(); group += size) {
    std::sort(group, group + size, std::greater());
    group_ranks.push_back(std::accumulate(group, group + op.groups.summed, 0.0F));
  }
  return are_clearly_ordered(group_ranks, op.groups.used) &&
         are_clearly_ordered(ranks_of(op, input), op.used);
}

/// Nothing brings an input without a norm back to unit size.
float input_magnitude(float magnitude, bool norm) {
  return norm || magnitude == 0 ? magnitude : std::clamp(magnitude, 0.3F, 2.0F);
}

StockTrial make_route_trial(const RouteShape& shape) {
  constexpr int stock = 23;
  // In a row of zeros, every expert ties.
  constexpr std::array magnitudes{1.0F, 0.01F, 30.0F, 1.0F, 2.0F, 0.0F};
  Random random;
  const bool biased = shape.scores == RouteScores::sigmoid && !shape.ties;
  const RouteOp op{.input = residual_id,
                   .norm = shape.norm ? std::optional(random.norm(shape.width)) : std::nullopt,
                   .router = shape.ties ? tying_router(random, shape.experts, shape.width)
                                        : random.matrix(f32, shape.experts, shape.width),
                   .bias = random.values(shape.bias ? shape.experts : 0),
                   .scores = shape.scores,
                   .choice_bias = random.values(biased ? shape.experts : 0, 0.2F),
                   .groups = shape.groups,
                   .used = shape.used,
                   .sum_epsilon = shape.sum_epsilon,
                   .scale = shape.scale,
                   .expert_scales = shape.expert_scales ? random.norm(shape.experts).weight
                                                        : std::vector<float>(),
                   .shared_gate = random.values(shape.shared ? shape.width : 0, 0.05F),
                   .output = route_id};
  std::vector<float> inputs;
  for (std::size_t attempt = 0; std::ssize(inputs) < std::int64_t{stock} * shape.width; ++attempt) {
    const std::vector<float> input = random.values(
        shape.width, input_magnitude(magnitudes[attempt % magnitudes.size()], shape.norm));
    if (is_clear_choice(op, input)) {
      inputs.insert(inputs.end(), input.begin(), input.end());
    }
  }
  StockTrial trial = route_trial(op, std::move(inputs));
  trial.row_counts = usual_row_counts(shape.size);
  for (int index = 0; index < std::ssize(trial.expected.values); ++index) {
    const bool is_expert = index % trial.expected.width < op.used;
    trial.expected.noise.push_back(is_expert ? 0
                                             : 0x1p-16F * std::abs(trial.expected.values[index]));
  }
  return trial;
}

struct ExpertsShape {
  int width = 0;
  int hidden = 0;
  int experts = 0;
  int used = 0;
  std::array<WeightFormat, 3> formats{};  ///< Of gate, up and down.
  bool shared = false;
  /// Every row uses the last expert, most use a few others, and some experts get no row.
  bool skewed = false;
  bool biases = false;
  Nonlinearity nonlinearity = Nonlinearity::silu;
  bool clamped = false;
  bool stores = false;
  bool gated = true;
  bool norm = true;
  std::vector<int> row_counts;
};

std::vector<float> random_route(Random& random, const ExpertsShape& shape) {
  std::vector<float> route;
  while (std::ssize(route) < shape.used) {
    const int skewed = route.empty() ? 0 : random.below(1 + random.below(shape.experts * 3 / 4));
    const auto expert =
        static_cast<float>(shape.skewed ? shape.experts - 1 - skewed : random.below(shape.experts));
    if (std::ranges::count(route, expert) == 0) {
      route.push_back(expert);
    }
  }
  for (int slot = 0; slot <= shape.used; ++slot) {
    route.push_back(random.between(0.2F, 1));
  }
  return route;
}

StockTrial make_experts_trial(const ExpertsShape& shape) {
  constexpr std::array magnitudes{1.0F, 0.01F, 30.0F, 0.5F};
  Random random;
  ExpertsOp op{.residual = residual_id,
               .norm = shape.norm ? std::optional(random.norm(shape.width)) : std::nullopt,
               .route = route_id,
               .gate = random.stack(shape.formats[0], shape.experts, shape.hidden, shape.width),
               .up = random.stack(shape.formats[1], shape.experts, shape.hidden, shape.width),
               .down = random.stack(shape.formats[2], shape.experts, shape.width, shape.hidden),
               .gate_bias = random.values(shape.biases ? shape.experts * shape.hidden : 0, 0.5F),
               .up_bias = random.values(shape.biases ? shape.experts * shape.hidden : 0, 0.5F),
               .down_bias = random.values(shape.biases ? shape.experts * shape.width : 0, 0.5F),
               .nonlinearity = shape.nonlinearity};
  if (!shape.gated) {
    op.gate = {};
    op.gate_bias.clear();
  }
  if (shape.clamped) {
    // Low enough that many sums reach it.
    op.clamped = ClampedSwiglu{.limit = 1.25F, .slope = 1.702F};
  }
  if (shape.stores) {
    op.output = output_id;
  }
  StockTrial trial{.program = {{{"residual", shape.width},
                                {"route", 2 * shape.used + 1},
                                {"shared", shape.width},
                                {"output", shape.width}},
                               {op}},
                   .stock = std::ranges::max(shape.row_counts) > 100 ? 67 : 11,
                   .output = op.output.value_or(residual_id),
                   .row_counts = shape.row_counts};
  for (int row = 0; row < trial.stock; ++row) {
    append(trial.inputs[residual_id],
           random.values(shape.width,
                         input_magnitude(magnitudes[row % magnitudes.size()], shape.norm)));
    append(trial.inputs[route_id], random_route(random, shape));
  }
  trial.inputs.try_emplace(trial.output, trial.inputs[residual_id].size(), not_a_number);
  trial.ask_reference();
  std::vector<float> routed = trial.expected.values;
  if (!shape.stores) {
    std::ranges::transform(routed, trial.inputs[residual_id], routed.begin(), std::minus());
  }
  if (shape.shared) {
    std::get<ExpertsOp>(trial.program.ops.front()).shared = shared_id;
    trial.inputs[shared_id] = random.values(routed.size(), 0.5F);
    trial.ask_reference();
  }
  // Each of the three products adds the noise of a Linear case, the last on an input with more
  // outliers. Independent errors add as squares.
  trial.expected.noise = relative_noise(routed, shape.width, 10 * eight_bit_noise);
  return trial;
}

void add_route_cases(std::vector<Case>& cases, Size size) {
  using enum RouteScores;
  const auto add = [&](std::string name, RouteShape shape) {
    shape.size = size;
    cases.push_back(make_stock_case("Route", std::move(name), make_route_trial, shape));
  };
  add("softmax_128", {256, 128, 8, softmax, 0.0F});
  add("softmax_256_shared", {size == Size::full ? 2048 : 128, 256, 8, softmax, 0.0F, true});
  add("softmax_512_shared", {96, 512, 10, softmax, 0.0F, true});
  add("softmax_60_unnormalised", {160, 60, 4, softmax, {}, false, 2.5F});
  add("sigmoid_32", {416, 32, 4, sigmoid, 0.05F, false, 1.5F});
  add("one_of_5", {64, 5, 1, sigmoid});
  add("all_of_3", {32, 3, 3, softmax, 0.0F});
  add("softmax_ties", {64, 200, 8, softmax, 0.0F, false, 1, true});
  add("sigmoid_ties", {64, 19, 6, sigmoid, 1e-6F, false, 1, true});
  add("bias", {.width = 96, .experts = 32, .used = 4, .sum_epsilon = 0.0F, .bias = true});
  add("expert_scales",
      {.width = 64, .experts = 128, .used = 8, .sum_epsilon = 0.0F, .expert_scales = true});
  add("sigmoid_22_of_512", {128, 512, 22, sigmoid, 1e-20F, false, 5});
  add("no_norm", {.width = 320,
                  .experts = 512,
                  .used = 10,
                  .sum_epsilon = 0.0F,
                  .shared = true,
                  .norm = false});
  const auto add_grouped = [&](std::string name, RouteShape shape, RouteGroups groups) {
    shape.groups = groups;
    add(std::move(name), shape);
  };
  add_grouped("groups_4_of_8", {224, 256, 8, sigmoid, 1e-20F, false, 2.5F}, {8, 4});
  add_grouped("groups_3_of_8_by_best", {96, 160, 6, softmax}, {8, 3, 1});
  add_grouped("groups_1_of_3", {32, 15, 5, sigmoid}, {3, 1});
  add_grouped("groups_ties", {64, 24, 5, sigmoid, 0.0F, false, 1, true}, {6, 2});
}

}  // namespace

void add_expert_cases(std::vector<Case>& cases, Size size) {
  add_route_cases(cases, size);
  const auto add = [&](std::string name, ExpertsShape shape, std::vector<int> row_counts) {
    shape.row_counts = std::move(row_counts);
    cases.push_back(make_stock_case("Experts", std::move(name), make_experts_trial, shape));
  };
  for (const FormatInfo& info : weight_formats()) {
    const bool wide = info.block_weights > 32;
    add(std::string(info.name),
        {wide ? 256 : 160, wide ? 256 : 96, 5, 2, {info.format, info.format, info.format}},
        size == Size::full ? std::vector{1, 3, 70} : std::vector{1, 17});
  }
  const std::vector<int> usual = usual_row_counts(size);
  add("hidden_96", {256, 96, 32, 4, {q4_k, q4_k, q8_0}}, usual);
  add("skewed_shared", {128, 64, 16, 4, {q8_0, q8_0, q8_0}, true, true}, usual);
  add("many_experts", {64, 32, 512, 10, {q4_0, q4_0, q5_0}, true}, usual);
  add("mixed_formats", {256, 32, 6, 1, {q5_k, q4_0, f16}, false, true}, usual);
  const auto add_clamped = [&](std::string name, ExpertsShape shape) {
    shape.biases = shape.clamped = true;
    add(std::move(name), std::move(shape), usual);
  };
  add_clamped("clamped_MXFP4", {320, 320, 8, 4, {mxfp4, mxfp4, mxfp4}});
  add_clamped("clamped_mixed", {96, 96, 5, 2, {q8_0, f16, bf16}});
  const auto add_stored = [&](std::string name, ExpertsShape shape) {
    shape.nonlinearity = Nonlinearity::gelu;
    shape.stores = true;
    add(std::move(name), std::move(shape), usual);
  };
  add_stored("stored_gelu", {256, 192, 16, 8, {q4_k, q4_k, q8_0}});
  add_stored("stored_gelu_float", {64, 32, 4, 2, {f32, f32, f32}, true});
  const auto gateless = [](ExpertsShape shape) {
    shape.nonlinearity = Nonlinearity::squared_relu;
    shape.gated = false;
    return shape;
  };
  const auto unnormalised = [](ExpertsShape shape) {
    shape.norm = false;
    shape.stores = true;
    return shape;
  };
  add("gateless", gateless({288, 160, 8, 3, {q5_0, q5_0, q8_0}, true}), usual);
  add("gateless_float_biases", gateless({64, 96, 4, 2, {f16, f16, f32}, false, true, true}), usual);
  add("gateless_22_of_512", unnormalised(gateless({64, 96, 512, 22, {q8_0, q8_0, q8_0}})), usual);
  add("no_norm_10_of_512", unnormalised({256, 64, 512, 10, {q4_k, q4_k, q8_0}, true}), usual);
  add("no_norm",
      {.width = 96,
       .hidden = 64,
       .experts = 6,
       .used = 2,
       .formats = {q8_0, q8_0, q8_0},
       .norm = false},
      usual);
  if (size == Size::full) {
    add("gateless_1856", gateless({2688, 1856, 8, 6, {q5_0, q5_0, q8_0}, true}), {1, 3, 33});
    add("hidden_512", {512, 512, 16, 8, {q4_k, q4_k, q6_k}, true}, {1, 2, 9, 130});
    add("hidden_1792", {2048, 1792, 6, 4, {q8_0, q8_0, q8_0}}, {1, 3, 33});
    // A token's hidden rows are more than the 64 KiB of shared memory that some GPUs give a block.
    add("hidden_6656", {64, 6656, 8, 8, {q8_0, q8_0, q8_0}}, {1, 2});
  }
}

}  // namespace kamerton::conformance
