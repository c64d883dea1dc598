// Splice, Gather, Fold and Pointwise, each by itself, and then a tower that is made of them.

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/conformance/sequences.h"
#include "backends/conformance/stock_trial.h"

namespace kamerton::conformance {
namespace {

enum : ActivationId { input_id, output_id };

constexpr int stock = 11;
/// A few products of floats, and gates that need not be exact to the last bits.
constexpr float float_noise = 0x1p-19F;

std::vector<float> random_rows(Random& random, int rows, int width, float magnitude = 1) {
  return random.values(static_cast<std::size_t>(rows) * width, magnitude);
}

struct SpliceShape {
  int width = 0;
  int first = 0;  ///< The source has a third part after those columns.
  bool accumulates = false;
};

/// One addition has one right answer, so this needs no reference.
void check_splice(const SpliceShape& shape, const Variant& variant) {
  // Sizes come back with other runs, so that what a device has captured is replayed.
  const std::vector<Step> steps{
      {{0, 70}}, {{1, 9}, {0, 1}, {2, 40}}, {{0, 70}}, {{0, 70}}, {{0, 1}}, {{0, 1}},
      {{0, 1}},  {{1, 1}, {2, 3}}};
  const std::vector<std::vector<MediaRun>> runs{
      {{3, 64}},       {{0, 2}, {2, 7}, {9, 1}, {15, 35}}, {}, {{0, 70}}, {}, {{0, 1}}, {},
      {{1, 1}, {3, 1}}};
  Random random;
  const Schedule schedule(random, std::vector<int>(3), steps);
  const int source_width = shape.first + shape.width + (shape.first > 0 ? shape.width : 0);
  const Program program{{{"source", source_width}, {"output", shape.width}},
                        {SpliceOp{{input_id, shape.first}, shape.accumulates, output_id}}};
  StageOptions options{schedule.limits()};
  options.limits.drafts = true;
  const auto stage = variant.compile(program, options);
  for (int step = 0; step < schedule.steps(); ++step) {
    Batch batch = schedule.batch(step);
    batch.phase = batch.rows() <= max_decode_rows ? Phase::decode : Phase::prompt;
    batch.media = runs[step];
    const std::vector<float> source = random_rows(random, batch.rows(), source_width);
    std::vector<float> expected = random_rows(random, batch.rows(), shape.width);
    stage->write(input_id, source);
    stage->write(output_id, expected);
    stage->run(batch);
    for (int taken = 0; const auto& [first_row, rows] : batch.media) {
      for (int index = 0; index < rows * shape.width; ++index) {
        float& value = expected[first_row * shape.width + index];
        value = source[(taken + index / shape.width) * source_width + shape.first +
                       index % shape.width] +
                (shape.accumulates ? value : 0);
      }
      taken += rows;
    }
    expect_equal(schedule.describe(step), read_rows(*stage, output_id, batch.rows(), shape.width),
                 expected, shape.width);
  }
}

/// Rows of a Gather's taps, of which some lie outside the table.
std::vector<float> random_taps(Random& random, int rows, int taps, int entries) {
  std::vector<float> values;
  for (int row = 0; row < rows; ++row) {
    for (int tap = 0; tap < taps; ++tap) {
      const int outside = row % 2 == 0 ? -2 : entries + 1;
      values.push_back(static_cast<float>(row % 5 == tap ? outside : random.below(entries)));
    }
    append(values, random.values(taps));
  }
  return values;
}

StockTrial with_answers(StockTrial trial, Size size) {
  trial.stock = stock;
  trial.row_counts = usual_row_counts(size);
  trial.ask_reference();
  trial.expected.noise = relative_noise(trial.expected.values, trial.expected.width, float_noise);
  return trial;
}

struct GatherShape {
  int width = 0;
  int entries = 0;
  int taps = 0;
  Size size = Size::full;
};

StockTrial make_gather_trial(const GatherShape& shape) {
  Random random;
  StockTrial trial{.output = output_id};
  trial.inputs[input_id] = random_taps(random, stock, shape.taps, shape.entries);
  trial.inputs[output_id] = random_rows(random, stock, shape.width);
  const Tensor table = make_tensor(random_rows(random, shape.entries, shape.width), shape.width);
  trial.program = {{{"taps", 2 * shape.taps}, {"output", shape.width}},
                   {GatherOp{input_id, table, output_id}}};
  return with_answers(std::move(trial), shape.size);
}

struct PointwiseShape {
  int width = 0;
  bool scales = false;
  bool bias = false;
  bool bounds = false;
  std::optional<Nonlinearity> gate;
  int input_first = 0;
  int output_first = 0;
  bool in_place = false;
  Size size = Size::full;
};

StockTrial make_pointwise_trial(const PointwiseShape& shape) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  Random random;
  PointwiseOp op{.input = {input_id, shape.input_first},
                 .width = shape.width,
                 .scales = random.values(shape.scales ? shape.width : 0),
                 .bias = random.values(shape.bias ? shape.width : 0),
                 .gate = shape.gate,
                 .output = {shape.in_place ? input_id : output_id, shape.output_first}};
  for (int column = 0; shape.bounds && column < shape.width; ++column) {
    op.low.push_back(column % 7 == 0 ? -infinity : random.between(-2, 0));
    op.high.push_back(column % 5 == 0 ? infinity : random.between(0.1F, 2));
  }
  // Columns on both sides must stay as they are.
  const int input_width = 2 * shape.input_first + shape.width;
  const int output_width = 2 * shape.output_first + op.output_width();
  StockTrial trial{.output = op.output.activation};
  trial.inputs[input_id] = random_rows(random, stock, input_width, 2);
  if (!shape.in_place) {
    trial.inputs[output_id] = random_rows(random, stock, output_width);
  }
  trial.program = {{{"input", input_width}, {"output", output_width}}, {op}};
  return with_answers(std::move(trial), shape.size);
}

/// Whole sequences with an output for each `folded` rows, as a tower takes them.
class FoldedBatches {
 public:
  /// `outputs` gives those of each sequence of each step.
  FoldedBatches(Random& random, const std::vector<std::vector<int>>& outputs, int folded)
      : schedule_(make_schedule(random, outputs, folded)), folded_(folded) {
    for (int row = folded - 1; row < schedule_.limits().rows; row += folded) {
      outputs_.push_back({row});
    }
  }

  [[nodiscard]] int steps() const { return schedule_.steps(); }
  [[nodiscard]] Batch batch(int step) const {
    Batch batch = schedule_.batch(step);
    batch.outputs = std::span(outputs_).first(batch.rows() / folded_);
    return batch;
  }
  [[nodiscard]] StageOptions options() const {
    StageOptions options{schedule_.limits()};
    options.limits.outputs = static_cast<int>(outputs_.size());
    return options;
  }

 private:
  static Schedule make_schedule(Random& random, const std::vector<std::vector<int>>& outputs,
                                int folded) {
    std::vector<Step> steps;
    int sequences = 0;
    for (const std::vector<int>& counts : outputs) {
      Step& step = steps.emplace_back();
      for (const int count : counts) {
        step.push_back({sequences++, count * folded});
      }
    }
    return {random, std::vector<int>(sequences), steps};
  }

  Schedule schedule_;
  int folded_;
  std::vector<OutputRequest> outputs_;
};

struct FoldShape {
  int width = 0;
  int rows = 0;
  bool averages = false;
  int most_outputs = 0;
};

/// The reference has no part in this either.
void check_fold(const FoldShape& shape, const Variant& variant) {
  Random random;
  const FoldedBatches batches(random, {{1}, {shape.most_outputs}, {3, 1, 5}}, shape.rows);
  const int width = shape.width * (shape.averages ? 1 : shape.rows);
  const Program program{{{"input", shape.width}, {"output", width, true}},
                        {FoldOp{input_id, shape.rows, shape.averages, output_id}}};
  const auto stage = variant.compile(program, batches.options());
  for (int step = 0; step < batches.steps(); ++step) {
    const Batch batch = batches.batch(step);
    const std::vector<float> input = random_rows(random, batch.rows(), shape.width);
    stage->write(input_id, input);
    stage->run(batch);
    const std::string what = fmt::format("{} rows", batch.rows());
    const auto output = read_rows(*stage, output_id, batch.rows() / shape.rows, width);
    if (!shape.averages) {
      expect_equal(what, output, input, width);
      continue;
    }
    std::vector<float> means(output.size());
    for (int index = 0; index < std::ssize(input); ++index) {
      means[index / (shape.rows * width) * width + index % width] +=
          input[index] / static_cast<float>(shape.rows);
    }
    expect_close(what, output, {width, means, relative_noise(means, width, float_noise)});
  }
}

struct TowerShape {
  int patch_width = 0;
  int heads = 0;
  int head_width = 0;
  int hidden_width = 0;
  int folded = 0;
  std::vector<std::vector<int>> outputs;  ///< See FoldedBatches.
};

/// Patches with learnt positions, a layer with a 2-D RoPE, and a merger, all with F16 weights.
class TowerTrial {
 public:
  explicit TowerTrial(const TowerShape& shape)
      : shape_(shape),
        width_(shape.heads * shape.head_width),
        batches_(random_, shape.outputs, shape.folded),
        program_{{{"patches", shape.patch_width},
                  {"taps", 2 * taps_per_row},
                  {"residual", width_},
                  {"normalized", width_},
                  {"heads", 3 * width_},
                  {"attended", width_},
                  {"hidden", shape.hidden_width},
                  {"folded", shape.folded * width_, true},
                  {"result", result_width, true}}} {
    add_linear(patches, residual, Epilogue::store);
    program_.ops.emplace_back(
        GatherOp{taps, make_tensor(random_rows(random_, entries, width_, 0.5F), width_), residual});
    add_layer();
    program_.ops.emplace_back(FoldOp{residual, shape.folded, false, folded});
    program_.ops.emplace_back(KeepOutputsOp{});
    add_linear(folded, result, Epilogue::store);
    expected_ = {result_width, play(reference_variant())};
  }

  void check(const Variant& variant) const {
    // Six products and attention may each round their inputs to 16 bits.
    const float rounding = variant.sums_in_halves() ? 3 * eight_bit_noise : 0x1p-10F;
    Expected expected = expected_;
    expected.noise = relative_noise(expected.values, result_width, std::sqrt(7.0F) * rounding);
    expect_close("all steps", play(variant), expected);
  }

 private:
  enum : ActivationId {
    patches,
    taps,
    residual,
    normalized,
    heads,
    attended,
    hidden,
    folded,
    result
  };
  static constexpr int taps_per_row = 4;
  static constexpr int entries = 49;
  static constexpr int result_width = 96;

  void add_linear(ActivationId input, ActivationId output, Epilogue epilogue) {
    const int rows = program_.activations[output].width;
    const Tensor weights =
        random_.matrix(WeightFormat::f16, rows, program_.activations[input].width);
    program_.ops.emplace_back(LinearOp{.input = input,
                                       .projections = {{weights, random_.values(rows, 0.5F)}},
                                       .epilogue = epilogue,
                                       .nonlinearity = Nonlinearity::gelu,
                                       .output = output});
  }

  void add_norm() {
    program_.ops.emplace_back(NormOp{
        .input = residual, .norm = random_.norm(width_), .centered = true, .output = normalized});
  }

  void add_layer() {
    Rope rope = make_rope(RopePairing::halves, shape_.head_width / 4);
    append(rope.frequencies, std::vector(rope.frequencies));
    rope.axes.resize(rope.frequencies.size() / 2, 0);
    rope.axes.resize(rope.frequencies.size(), 1);
    add_norm();
    add_linear(normalized, heads, Epilogue::store);
    program_.ops.emplace_back(
        AttentionOp{.input = heads,
                    .heads = {.queries = shape_.heads,
                              .kv = shape_.heads,
                              .width = shape_.head_width,
                              .rope = rope,
                              .scale = 1 / std::sqrt(static_cast<float>(shape_.head_width))},
                    .mask = BidirectionalMask{},
                    .output = attended});
    add_linear(attended, residual, Epilogue::add);
    add_norm();
    add_linear(normalized, hidden, Epilogue::activate);
    add_linear(hidden, residual, Epilogue::add);
  }

  [[nodiscard]] std::vector<float> play(const Variant& variant) const {
    const auto stage = variant.compile(program_, batches_.options());
    Random random;
    std::vector<float> results;
    for (int step = 0; step < batches_.steps(); ++step) {
      Batch batch = batches_.batch(step);
      std::vector<Place> places(batch.rows());
      std::ranges::generate(places, [&] { return Place{random.below(64), random.below(64)}; });
      batch.places = places;
      stage->write(patches, random_rows(random, batch.rows(), shape_.patch_width));
      stage->write(taps, random_taps(random, batch.rows(), taps_per_row, entries));
      stage->run(batch);
      append(results, read_rows(*stage, result, batch.rows() / shape_.folded, result_width));
    }
    return results;
  }

  Random random_;
  TowerShape shape_;
  int width_;
  FoldedBatches batches_;
  Program program_;
  Expected expected_;
};

/// A case that computes its own answers.
template <typename Shape>
Case make_plain_case(std::string group, std::string name,
                     void (*check)(const Shape&, const Variant&), const Shape& shape) {
  return {std::move(group), std::move(name),
          [=]() -> Check { return std::bind_front(check, shape); }};
}

void add_pointwise_cases(std::vector<Case>& cases, Size size) {
  using enum Nonlinearity;
  const auto add = [&](std::string name, PointwiseShape shape) {
    shape.size = size;
    cases.push_back(make_stock_case("Pointwise", std::move(name), make_pointwise_trial, shape));
  };
  add("copy", {.width = 96, .input_first = 32, .output_first = 64});
  add("scales", {.width = 588, .scales = true});
  add("bias_in_place", {.width = 768, .bias = true, .in_place = true});
  add("bounds_in_place",
      {.width = 37, .bounds = true, .input_first = 3, .output_first = 3, .in_place = true});
  add("all", {45, true, true, true, {}, 5, 1});
  add("silu", {.width = size == Size::full ? 2 * 4304 : 160, .gate = silu});
  add("gelu", {74, true, true, true, gelu, 7, 2});
  add("gelu_erf", {.width = 128, .bounds = true, .gate = gelu_erf});
}

}  // namespace

void add_media_cases(std::vector<Case>& cases, Size size) {
  const bool full = size == Size::full;
  const auto add_splice = [&](std::string name, SpliceShape shape) {
    cases.push_back(make_plain_case("Splice", std::move(name), check_splice, shape));
  };
  add_splice("replacing", {576});
  add_splice("accumulated", {full ? 2560 : 96, full ? 2560 : 96, true});
  add_splice("odd", {37, 3});

  const auto add_gather = [&](std::string name, GatherShape shape) {
    shape.size = size;
    cases.push_back(make_stock_case("Gather", std::move(name), make_gather_trial, shape));
  };
  add_gather("one_tap", {768, full ? 1024 : 16, 1});
  add_gather("four_taps", {full ? 1152 : 144, 49, 4});
  add_gather("odd", {37, 5, 16});

  const auto add_fold = [&](std::string name, FoldShape shape) {
    cases.push_back(make_plain_case("Fold", std::move(name), check_fold, shape));
  };
  add_fold("side_by_side", {72, 4, false, full ? 4096 : 20});
  add_fold("side_by_side_odd", {37, 3, false, 20});
  add_fold("averaged", {full ? 1152 : 144, 16, true, full ? 64 : 9});
  add_fold("averaged_odd", {21, 9, true, 9});

  add_pointwise_cases(cases, size);

  const auto add_tower = [&](std::string name, const TowerShape& shape) {
    cases.push_back(make_case<TowerTrial>("Tower", std::move(name), shape));
  };
  add_tower("w72", {588, 2, 72, full ? 4304 : 208, 4, {{18}, {1}, {3, 17, 1}}});
  add_tower("w64", {768, 3, 64, 256, 16, {{full ? 20 : 5}, {1, 2}}});
  if (full) {
    add_tower("w72_many", {44, 1, 72, 48, 4, {std::vector(128, 32)}});
  }
}

}  // namespace kamerton::conformance
