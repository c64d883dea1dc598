// Mamba's two ops, SiluConv and Scan.

#include <algorithm>
#include <cmath>

#include "backends/conformance/recurrent_trial.h"

namespace kamerton::conformance {
namespace {

enum : ActivationId { input_id, output_id, convolved_id, steps_id };

/// The chunked scan may multiply 16-bit floats, several in a row, with sums in floats.
constexpr float scan_noise = 0x1p-9F;

struct ConvShape {
  int channels = 0;
  int taps = 0;
  int dilation = 1;
  int first_column = 0;
  bool bias = false;
  bool accumulates = false;
};

RecurrentSubject silu_conv(const ConvShape& shape, Random& random) {
  const SiluConvOp op{.input = {input_id, shape.first_column},
                      .conv = random.conv(shape.channels, shape.taps),
                      .dilation = shape.dilation,
                      .bias = random.values(shape.bias ? shape.channels : 0, 0.5F),
                      .accumulates = shape.accumulates,
                      .output = output_id};
  return {{{{"input", shape.channels + 2 * shape.first_column}, {"output", shape.channels}}, {op}},
          [=](std::span<const float> output, const Inputs& /*inputs*/) {
            return relative_noise(output, shape.channels, 0x1p-18F);
          },
          [](std::span<const float> state) { return std::vector<float>(state.size()); }};
}

/// The root mean square that a head's state may reach in `tokens`, from inputs of unit size.
float state_size(const ScanOp& op, int head, int tokens) {
  const std::size_t rates = op.decays_by_head() ? 1 : op.state_width;
  const float weakest = -std::ranges::max(std::span(op.decay_rate).subspan(head * rates, rates));
  const float step = std::log1p(std::exp(op.time_bias[head] + 1));
  const float remembered = std::min(static_cast<float>(tokens), 1 + 1 / (2 * step * weakest));
  return std::hypot(0.2F, step * std::sqrt(remembered));
}

/// As in the models, the gates and Mamba 2's steps come from one activation, and the convolved
/// values and selections from another. Mamba 1's steps have their own.
RecurrentSubject scan(const ScanShape& shape, int longest, Random& random) {
  const int width = shape.heads * shape.head_width;
  const int input_width = width + 8 + shape.heads;
  ScanOp op = random.scan(shape);
  op.gates = {input_id};
  op.values = {convolved_id};
  op.selections = {convolved_id, width};
  op.steps = shape.by_state ? Columns{steps_id} : Columns{input_id, width + 8};
  op.output = output_id;
  std::vector<float> sizes(shape.heads);
  for (int head = 0; head < shape.heads; ++head) {
    sizes[head] = state_size(op, head, longest);
  }
  const auto output_noise = [=](std::span<const float> output, const Inputs& inputs) {
    std::vector<float> noise(output.size());
    for (std::size_t index = 0; index < noise.size(); ++index) {
      const float gate = inputs.at(input_id)[index / width * input_width + index % width];
      const float recalled = sizes[index % width / shape.head_width] *
                             std::sqrt(static_cast<float>(shape.state_width));
      noise[index] = scan_noise * (recalled + 1) * std::abs(gate / (1 + std::exp(-gate)));
    }
    return noise;
  };
  const auto state_noise = [=](std::span<const float> state) {
    std::vector<float> noise;
    for (const float size : sizes) {
      noise.insert(noise.end(), state.size() / sizes.size(), scan_noise * size);
    }
    return noise;
  };
  return {{{{"input", input_width},
            {"output", width},
            {"convolved", width + 2 * shape.groups * shape.state_width},
            {"steps", shape.heads}},
           {op}},
          output_noise,
          state_noise};
}

/// The most tokens that any sequence is given.
int longest_in(const Traffic& traffic) {
  std::vector<int> tokens(traffic.histories.size());
  for (const Step& step : traffic.steps) {
    for (const auto& [sequence, rows] : step) {
      tokens[sequence] += rows;
    }
  }
  return std::ranges::max(tokens);
}

}  // namespace

void add_state_space_cases(std::vector<Case>& cases, Size size) {
  const bool full = size == Size::full;
  const Traffic ragged = ragged_traffic(size);
  const Traffic crowded = crowded_traffic(full ? 65 : 18);
  const Traffic lengthy = lengthy_traffic(size);
  const auto add_conv = [&](std::string name, const Traffic& traffic, ConvShape shape) {
    cases.push_back(make_recurrent_case("SiluConv", std::move(name),
                                        {std::bind_front(silu_conv, shape), traffic}));
  };
  add_conv("taps_2", ragged, {16, 2});
  add_conv("mamba", ragged, {full ? 6144 : 288, 4, 1, full ? 4096 : 64, true});
  add_conv("odd", ragged, {101, 3, 1, 7, true});
  add_conv("dilation_3", ragged, {full ? 2560 : 160, 4, 3, 0, false, true});
  add_conv("longest_history", lengthy, {40, 5, 4, 4, true});
  add_conv("taps_8", crowded, {96, 8, 2});
  cases.push_back(make_recurrent_case(
      "SiluConv", "snapshots",
      with_snapshots(std::bind_front(silu_conv, ConvShape{100, 4, 3, 12, true, true}))));

  const auto add_scan = [&](std::string_view kind, const Traffic& traffic, ScanShape shape) {
    std::string name = fmt::format("{}_h{}x{}_g{}_n{}", kind, shape.heads, shape.head_width,
                                   shape.groups, shape.state_width);
    cases.push_back(make_recurrent_case(
        "Scan", std::move(name), {std::bind_front(scan, shape, longest_in(traffic)), traffic}));
  };
  add_scan("ragged", ragged, {4, 64, 2, 128});
  add_scan("ragged", ragged, {3, 80, 1, 256});
  add_scan("ragged", ragged, {6, 8, 3, 16});
  add_scan("odd", ragged, {2, 5, 1, 12});
  add_scan("strong_decay", ragged, {2, 64, 1, 128, false, 4, 60});
  add_scan("weak_decay", lengthy, {2, 64, 2, 128, false, 1e-4F, 1e-2F});
  add_scan("crowded", crowded, {4, 32, 2, 64});
  add_scan("by_state", ragged, {full ? 1536 : 96, 1, 1, 16, true});
  add_scan("by_state_odd", crowded, {37, 1, 1, 8, true});
  add_scan("by_state_long", lengthy, {64, 1, 1, 16, true});
  if (full) {
    add_scan("nemotron", {{9, 0}, {{{0, 1}}, {{1, 150}}, decode_step(2)}}, {64, 64, 8, 128});
  }
  for (const ScanShape& shape : {ScanShape{2, 64, 1, 128}, ScanShape{48, 1, 1, 16, true}}) {
    RecurrentPlan plan = with_snapshots({});
    plan.make_subject = std::bind_front(scan, shape, longest_in(plan.traffic));
    cases.push_back(
        make_recurrent_case("Scan", shape.by_state ? "snapshots_by_state" : "snapshots", plan));
  }
}

}  // namespace kamerton::conformance
