// ShortConv, DeltaNet and their state slots.

#include <algorithm>
#include <array>
#include <cmath>
#include <future>

#include "backends/conformance/recurrent_trial.h"

namespace kamerton::conformance {
namespace {

constexpr ActivationId input_id = 0;
constexpr ActivationId output_id = 1;
/// The chunked delta rule may multiply 16-bit floats, several in a row, with sums in floats.
constexpr float delta_noise = 0x1p-7F;
constexpr float float_noise = 0x1p-21F;

std::vector<float> history_noise(std::span<const float> state) {
  return relative_noise(state, static_cast<int>(state.size()), float_noise);
}

RecurrentSubject short_conv(int channels, int taps, Random& random) {
  return {{{{"input", 3 * channels}, {"output", channels}},
           {ShortConvOp{input_id, random.conv(channels, taps), output_id}}},
          [=](std::span<const float> output, const Inputs& /*inputs*/) {
            return relative_noise(output, channels, 4 * float_noise);
          },
          history_noise};
}

struct DeltaOptions {
  int taps = 4;
  bool adjacent_values = false;
  bool sigmoid_gates = false;
};

RecurrentSubject delta_net(const DeltaShape& shape, DeltaOptions options, Random& random) {
  DeltaNetOp op = random.delta_net(shape, options.taps);
  op.input = input_id;
  op.output = output_id;
  op.adjacent_values = options.adjacent_values;
  op.sigmoid_gates = options.sigmoid_gates;
  const int columns = op.value_heads * op.value_width;
  const auto output_noise = [=](std::span<const float> output, const Inputs& inputs) {
    std::vector<float> noise = relative_noise(output, columns, 4 * float_noise);
    for (std::size_t index = 0; index < noise.size(); ++index) {
      // The norm leaves a head at about unit size, and the gate then scales its error.
      const float gate = inputs.at(
          input_id)[index / columns * shape.input_width() + op.conv.channels() + index % columns];
      noise[index] += delta_noise * (op.sigmoid_gates ? 1 : std::abs(gate)) / (1 + std::exp(-gate));
    }
    return noise;
  };
  const auto state_noise = [=](std::span<const float> state) {
    std::vector<float> noise = history_noise(state);
    const int matrix = shape.key_width * shape.value_width;
    const std::size_t count = static_cast<std::size_t>(shape.value_heads) * matrix;
    std::ranges::copy(relative_noise(state.last(count), matrix, 1.5F * delta_noise),
                      std::span(noise).last(count).begin());
    return noise;
  };
  // A query leans towards its key, as in real models, so that what it recalls rarely cancels.
  const auto lean = [keys = shape.key_heads * shape.key_width](std::span<float> row) {
    for (int i = 0; i < keys; ++i) {
      row[i] = 0.6F * row[i] + 0.8F * row[keys + i];
    }
  };
  return {{{{"input", shape.input_width()}, {"output", columns}}, {op}},
          output_noise,
          state_noise,
          lean};
}

/// Whole sequences that lie side by side in a batch, on states that are NaN.
class CenteredTrial {
 public:
  explicit CenteredTrial(int channels)
      : program_{{{"input", 3 * channels}, {"output", channels}},
                 {ShortConvOp{input_id, random_.conv(channels, 3), output_id, true}}},
        schedule_(
            random_, std::vector<int>(9),
            {{{0, 1}}, {{1, 1}}, {{2, 70}}, {{3, 16}, {4, 1}, {5, 2}, {6, 17}, {7, 1}, {8, 33}}}) {
    const std::vector<float> values = play(reference_variant());
    expected_ = {channels, values, relative_noise(values, channels, 4 * float_noise)};
  }

  void check(const Variant& variant) const { expect_close("all steps", play(variant), expected_); }

 private:
  [[nodiscard]] std::vector<float> play(const Variant& variant) const {
    const auto stage = variant.compile(program_, {schedule_.limits()});
    for (StateId state = 0; state < schedule_.limits().states; ++state) {
      stage->import_slot({CacheGroup::recurrent, state},
                         stale_page(CacheLayout(program_, {}).slot_bytes(CacheGroup::recurrent)));
    }
    Random random;
    std::vector<float> outputs;
    for (int step = 0; step < schedule_.steps(); ++step) {
      const Batch batch = schedule_.batch(step);
      const std::size_t width = program_.activations[input_id].width;
      append(outputs, run_mixer(*stage, program_, batch, random.values(batch.rows() * width)));
    }
    return outputs;
  }

  Random random_;
  Program program_;
  Schedule schedule_;
  Expected expected_;
};

/// States of three unlike layers come back exactly, and a copy changes no other state.
void check_state_slots(const Variant& variant) {
  constexpr int states = 4;
  Random random;
  const DeltaShape shape{1, 32, 2, 16};
  DeltaNetOp delta = random.delta_net(shape, 4);
  delta.input = 2;
  delta.output = 3;
  const Program program{
      {{"input", 96}, {"output", 32}, {"input", shape.input_width()}, {"output", 32}},
      {ShortConvOp{0, random.conv(32, 3), 1}, delta, ShortConvOp{0, random.conv(32, 2), 1}}};
  StageOptions options = options_for_rows(1);
  options.limits.states = states;
  const auto stage = variant.compile(program, options);
  const std::size_t floats =
      CacheLayout(program, {}).slot_bytes(CacheGroup::recurrent) / sizeof(float);
  std::vector<std::vector<float>> contents;
  for (StateId state = 0; state < states; ++state) {
    stage->import_slot({CacheGroup::recurrent, state},
                       std::as_bytes(std::span(contents.emplace_back(random.values(floats)))));
  }
  for (const auto& [from, to] : {std::pair(3, 1), std::pair(0, 3)}) {
    stage->copy_slot(CacheGroup::recurrent, {from, to});
    contents[to] = contents[from];
  }
  for (StateId state = 0; state < states; ++state) {
    expect_equal(fmt::format("state {}", state), exported(*stage, state, floats), contents[state],
                 32);
  }
}

/// Another thread exports and imports one state while steps advance a second.
void check_transfers_beside_steps(const Variant& variant) {
  Random random;
  const Program program = delta_net({1, 128, 2, 128}, {}, random).program;
  StageOptions options = options_for_rows(1);
  options.limits.states = 2;
  const auto stage = variant.compile(program, options);
  const std::size_t floats =
      CacheLayout(program, {}).slot_bytes(CacheGroup::recurrent) / sizeof(float);
  const std::vector<float> state = random.values(floats);
  const std::vector<float> input = random.values(program.activations[input_id].width);
  const std::array segments{Segment{.rows = 1}};
  const auto step = [&] { return run_mixer(*stage, program, {.segments = segments}, input); };
  const std::vector<float> alone = step();

  constexpr int repeats = 8;
  auto other = std::async(std::launch::async, [&] {
    std::vector<float> values = state;
    for (int repeat = 0; repeat < repeats; ++repeat) {
      stage->import_slot({CacheGroup::recurrent, 1}, std::as_bytes(std::span(values)));
      values = exported(*stage, 1, floats);
    }
    return values;
  });
  for (int repeat = 0; repeat < repeats; ++repeat) {
    expect_equal("a step beside transfers", step(), alone, 128);
  }
  expect_equal("a state moved beside steps", other.get(), state, 128);
}

}  // namespace

void add_recurrent_cases(std::vector<Case>& cases, Size size) {
  const Traffic ragged = ragged_traffic(size);
  const Traffic crowded = crowded_traffic(size == Size::full ? 65 : 18);
  const Traffic lengthy = lengthy_traffic(size);
  const auto add_conv = [&](std::string name, int channels, int taps, const Traffic& traffic) {
    cases.push_back(make_recurrent_case("ShortConv", std::move(name),
                                        {std::bind_front(short_conv, channels, taps), traffic}));
  };
  add_conv("taps_2", 16, 2, ragged);
  add_conv("taps_3", size == Size::full ? 2048 : 256, 3, ragged);
  add_conv("taps_4", 100, 4, ragged);
  add_conv("taps_5", 40, 5, crowded);
  add_conv("taps_7", 288, 7, ragged);
  add_conv("taps_8", 32, 8, lengthy);
  add_conv("crowded", 96, 3, crowded);
  add_conv("long", 128, 3, lengthy);
  cases.push_back(make_case<CenteredTrial>("ShortConv", "centered", 100));
  cases.push_back(
      make_case<CenteredTrial>("ShortConv", "centered_wide", size == Size::full ? 1024 : 288));

  const auto add_delta = [&](std::string_view kind, const Traffic& traffic, DeltaShape shape,
                             DeltaOptions options = {}) {
    std::string name = fmt::format("{}_k{}x{}_v{}x{}", kind, shape.key_heads, shape.key_width,
                                   shape.value_heads, shape.value_width);
    cases.push_back(make_recurrent_case("DeltaNet", std::move(name),
                                        {std::bind_front(delta_net, shape, options), traffic}));
  };
  add_delta("ragged", ragged, {2, 16, 6, 16});
  add_delta("ragged", ragged, {3, 32, 3, 32}, {.taps = 2});
  add_delta("ragged", ragged, {2, 32, 4, 64}, {.taps = 3});
  add_delta("ragged", ragged, {1, 64, 3, 16});
  add_delta("ragged", ragged, {2, 128, 4, 128});
  add_delta("strong_decay", ragged, {1, 128, 2, 128, 4, 60});
  add_delta("weak_decay", lengthy, {1, 128, 2, 128, 1e-5F, 1e-3F});
  add_delta("weak_decay", lengthy, {1, 16, 2, 32, 1e-5F, 1e-3F});
  add_delta("crowded", crowded, {2, 64, 4, 64});
  if (size == Size::full) {
    add_delta("wide", {{9, 0}, {{{0, 1}}, {{1, 70}}, decode_step(2)}}, {16, 128, 32, 128});
  }
  cases.push_back(make_recurrent_case("ShortConv", "snapshots",
                                      with_snapshots(std::bind_front(short_conv, 100, 4))));
  for (const int width : {16, 128}) {
    cases.push_back(
        make_recurrent_case("DeltaNet", fmt::format("snapshots_w{}", width),
                            with_snapshots(std::bind_front(
                                delta_net, DeltaShape{1, width, 2, width}, DeltaOptions()))));
    add_delta("adjacent_values", ragged, {2, width, 6, width}, {.adjacent_values = true});
    add_delta("sigmoid_gates", ragged, {1, width, 2, width}, {.sigmoid_gates = true});
  }
  cases.push_back({"States", "slots", [] { return check_state_slots; }});
  cases.push_back({"States", "beside_steps", [] { return check_transfers_beside_steps; }});
}

}  // namespace kamerton::conformance
