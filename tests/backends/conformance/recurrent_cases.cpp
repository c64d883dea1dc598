// ShortConv, DeltaNet and their state slots.

#include <algorithm>
#include <array>
#include <cmath>
#include <future>

#include "backends/conformance/compare.h"
#include "backends/conformance/sequences.h"
#include "backends/conformance/suite.h"

namespace kamerton::conformance {
namespace {

constexpr ActivationId input_id = 0;
constexpr ActivationId output_id = 1;
constexpr StateId spare_state = 0;
/// The chunked delta rule may multiply 16-bit floats, several in a row, with sums in floats.
constexpr float delta_noise = 0x1p-7F;
constexpr float float_noise = 0x1p-21F;

struct RecurrentShape {
  int taps = 0;
  int channels = 0;  ///< Of a ShortConv op, or 0 for DeltaNet.
  DeltaShape delta;
  Traffic traffic;
  std::vector<int> snapshot_rows;  ///< Each step takes a snapshot after those that it has.
  bool adjacent_values = false;
};

Program make_program(Random& random, const RecurrentShape& shape) {
  if (shape.channels > 0) {
    return {{{"input", 3 * shape.channels}, {"output", shape.channels}},
            {ShortConvOp{input_id, random.conv(shape.channels, shape.taps), output_id}}};
  }
  DeltaNetOp op = random.delta_net(shape.delta, shape.taps);
  op.input = input_id;
  op.output = output_id;
  op.adjacent_values = shape.adjacent_values;
  return {{{"input", shape.delta.input_width()}, {"output", op.value_heads * op.value_width}},
          {op}};
}

std::vector<float> exported(Stage& stage, StateId state, std::size_t floats) {
  std::vector<float> values(floats);
  stage.export_slot({CacheGroup::recurrent, state}, std::as_writable_bytes(std::span(values)));
  return values;
}

/// One recurrent op over several steps. Checks each step's output, then every state.
class RecurrentTrial {
 public:
  explicit RecurrentTrial(const RecurrentShape& shape)
      : program_(make_program(random_, shape)),
        delta_(std::get_if<DeltaNetOp>(&program_.ops.front())),
        schedule_(random_, shape.traffic.histories, shape.traffic.steps),
        state_floats_(CacheLayout(program_, {}).slot_bytes(CacheGroup::recurrent) / sizeof(float)),
        limits_(schedule_.limits()) {
    for (const int row : shape.snapshot_rows) {
      snapshots_.push_back({row, limits_.states++});
    }
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      first_states_.push_back(schedule_.history(sequence) > 0
                                  ? random_.values(state_floats_, 0.2F)
                                  : std::vector(state_floats_, not_a_number));
    }
    const std::unique_ptr<Stage> stage = start(reference_variant());
    for (int step = 0; step < schedule_.steps(); ++step) {
      inputs_.emplace_back();
      for (int row = 0; row < schedule_.batch(step).rows(); ++row) {
        append(inputs_[step], make_row());
      }
      outputs_.push_back(with_output_noise(run_step(*stage, step), inputs_[step]));
      for (const Snapshot& snapshot : batch(step).snapshots) {
        taken_.push_back(with_state_noise(exported(*stage, snapshot.state, state_floats_)));
      }
    }
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      last_states_.push_back(
          with_state_noise(exported(*stage, schedule_.state(sequence), state_floats_)));
    }
  }

  void check(const Variant& variant) const {
    const std::unique_ptr<Stage> stage = start(variant);
    const std::vector<float> spare = exported(*stage, spare_state, state_floats_);
    auto expected = taken_.begin();
    for (int step = 0; step < schedule_.steps(); ++step) {
      expect_close(schedule_.describe(step), run_step(*stage, step), outputs_[step]);
      for (const auto& [row, state] : batch(step).snapshots) {
        expect_close(fmt::format("snapshot after row {} of {}", row, schedule_.describe(step)),
                     exported(*stage, state, state_floats_), *expected++);
      }
    }
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      expect_close(fmt::format("state of sequence {}", sequence),
                   exported(*stage, schedule_.state(sequence), state_floats_),
                   last_states_[sequence]);
    }
    expect_equal("an unused state", exported(*stage, spare_state, state_floats_), spare,
                 width(output_id));
  }

 private:
  [[nodiscard]] int width(ActivationId id) const { return program_.activations[id].width; }

  /// A query leans towards its key, as in real models, so that what it recalls rarely cancels.
  std::vector<float> make_row() {
    std::vector<float> row = random_.values(width(input_id));
    const int keys = delta_ != nullptr ? delta_->key_heads * delta_->key_width : 0;
    for (int i = 0; i < keys; ++i) {
      row[i] = 0.6F * row[i] + 0.8F * row[keys + i];
    }
    return row;
  }

  [[nodiscard]] Expected with_output_noise(const std::vector<float>& values,
                                           std::span<const float> inputs) const {
    const std::size_t columns = width(output_id);
    Expected expected{width(output_id), values,
                      relative_noise(values, width(output_id), 4 * float_noise)};
    for (std::size_t index = 0; delta_ != nullptr && index < values.size(); ++index) {
      // The norm leaves a head at about unit size, and the gate then scales its error.
      const float gate =
          inputs[index / columns * width(input_id) + delta_->conv.channels() + index % columns];
      expected.noise[index] += delta_noise * std::abs(gate / (1 + std::exp(-gate)));
    }
    return expected;
  }

  [[nodiscard]] Expected with_state_noise(const std::vector<float>& values) const {
    Expected expected{delta_ != nullptr ? delta_->value_width : width(output_id), values,
                      relative_noise(values, static_cast<int>(values.size()), float_noise)};
    if (delta_ != nullptr) {
      const int matrix = delta_->key_width * delta_->value_width;
      const std::size_t count = static_cast<std::size_t>(delta_->value_heads) * matrix;
      std::ranges::copy(relative_noise(std::span(values).last(count), matrix, 1.5F * delta_noise),
                        std::span(expected.noise).last(count).begin());
    }
    return expected;
  }

  /// A stage that holds the first states, half of them by way of a copy.
  [[nodiscard]] std::unique_ptr<Stage> start(const Variant& variant) const {
    std::unique_ptr<Stage> stage = variant.compile(program_, {limits_});
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      const auto bytes = std::as_bytes(std::span(first_states_[sequence]));
      stage->import_slot(
          {CacheGroup::recurrent, sequence % 2 == 0 ? spare_state : schedule_.state(sequence)},
          bytes);
      if (sequence % 2 == 0) {
        stage->copy_slot(CacheGroup::recurrent, {spare_state, schedule_.state(sequence)});
      }
    }
    return stage;
  }

  [[nodiscard]] Batch batch(int step) const {
    Batch whole = schedule_.batch(step);
    whole.snapshots = {snapshots_.begin(),
                       std::ranges::lower_bound(snapshots_, whole.rows(), {}, &Snapshot::row)};
    return whole;
  }

  std::vector<float> run_step(Stage& stage, int step) const {
    return run_mixer(stage, program_, batch(step), inputs_[step]);
  }

  Random random_;
  Program program_;
  const DeltaNetOp* delta_;
  Schedule schedule_;
  std::size_t state_floats_;
  StageLimits limits_;
  std::vector<Snapshot> snapshots_;
  std::vector<std::vector<float>> first_states_;
  std::vector<std::vector<float>> inputs_;
  std::vector<Expected> outputs_;
  std::vector<Expected> taken_;  ///< By step, and then by snapshot.
  std::vector<Expected> last_states_;
};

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
  const Program program = make_program(random, {.taps = 4, .delta = {1, 128, 2, 128}});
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

/// Token by token, in pieces shorter than the convolution, around chunk edges, and batched.
Traffic ragged_traffic(Size size) {
  Traffic traffic{{0, 70, 0, 1, 0},
                  {{{0, 1}},
                   {{0, 1}},
                   {{1, 1}},
                   {{0, 1}},
                   {{2, 2}},
                   {{2, 65}},
                   decode_step(5),
                   {{3, 1}, {0, 17}, {4, 1}, {2, 3}, {1, 2}},
                   {{4, 1}, {1, 1}},
                   {{0, 1}}}};
  if (size == Size::full) {
    traffic.steps.insert(traffic.steps.end(),
                         {{{3, 63}}, {{4, 64}, {1, 130}, {0, 1}}, decode_step(5)});
  }
  return traffic;
}

}  // namespace

void add_recurrent_cases(std::vector<Case>& cases, Size size) {
  const Traffic ragged = ragged_traffic(size);
  const Traffic crowded = crowded_traffic(size == Size::full ? 65 : 18);
  const Traffic lengthy{{0}, {{{0, size == Size::full ? 600 : 130}}, {{0, 1}}, {{0, 128}}}};
  const auto add_conv = [&](std::string name, int channels, int taps, const Traffic& traffic) {
    cases.push_back(make_case<RecurrentTrial>("ShortConv", std::move(name),
                                              RecurrentShape{taps, channels, {}, traffic}));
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
                             int taps = 4) {
    std::string name = fmt::format("{}_k{}x{}_v{}x{}", kind, shape.key_heads, shape.key_width,
                                   shape.value_heads, shape.value_width);
    cases.push_back(make_case<RecurrentTrial>("DeltaNet", std::move(name),
                                              RecurrentShape{taps, 0, shape, traffic}));
  };
  add_delta("ragged", ragged, {2, 16, 6, 16});
  add_delta("ragged", ragged, {3, 32, 3, 32}, 2);
  add_delta("ragged", ragged, {2, 32, 4, 64}, 3);
  add_delta("ragged", ragged, {1, 64, 3, 16});
  add_delta("ragged", ragged, {2, 128, 4, 128});
  add_delta("strong_decay", ragged, {1, 128, 2, 128, 4, 60});
  add_delta("weak_decay", lengthy, {1, 128, 2, 128, 1e-5F, 1e-3F});
  add_delta("weak_decay", lengthy, {1, 16, 2, 32, 1e-5F, 1e-3F});
  add_delta("crowded", crowded, {2, 64, 4, 64});
  if (size == Size::full) {
    add_delta("wide", {{9, 0}, {{{0, 1}}, {{1, 70}}, decode_step(2)}}, {16, 128, 32, 128});
  }
  // After a lone row, after neighbouring rows, within a chunk, and at a segment's end.
  const Traffic mixed{{5, 0, 70},
                      {{{0, 1}, {1, 140}, {2, 20}}, decode_step(3), {{2, 3}, {0, 1}, {1, 30}}}};
  const std::vector rows{0, 1, 2, 20, 90, 140, 150};
  cases.push_back(
      make_case<RecurrentTrial>("ShortConv", "snapshots", RecurrentShape{4, 100, {}, mixed, rows}));
  for (const int width : {16, 128}) {
    cases.push_back(
        make_case<RecurrentTrial>("DeltaNet", fmt::format("snapshots_w{}", width),
                                  RecurrentShape{4, 0, {1, width, 2, width}, mixed, rows}));
    cases.push_back(make_case<RecurrentTrial>(
        "DeltaNet", fmt::format("adjacent_values_w{}", width),
        RecurrentShape{
            .taps = 4, .delta = {2, width, 6, width}, .traffic = ragged, .adjacent_values = true}));
  }
  cases.push_back({"States", "slots", [] { return check_state_slots; }});
  cases.push_back({"States", "beside_steps", [] { return check_transfers_beside_steps; }});
}

}  // namespace kamerton::conformance
