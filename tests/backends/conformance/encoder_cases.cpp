// What an encoder and its decoder add: Unfold, an Embed that accumulates, shared caches, cross
// attention, and layer norms between products.

#include <algorithm>
#include <cmath>

#include "backends/conformance/compare.h"
#include "backends/conformance/sequences.h"
#include "backends/conformance/suite.h"

namespace kamerton::conformance {
namespace {

using enum WeightFormat;
using Play = std::function<std::vector<float>(const Variant&)>;

/// Holds what `play` yields to the reference's, within a variant's `noise` of each run of `width`
/// values.
Check compare_plays(const Play& play, int width,
                    const std::function<float(const Variant&)>& noise) {
  return [=, values = play(reference_variant())](const Variant& variant) {
    expect_close("all steps", play(variant),
                 {width, values, relative_noise(values, width, noise(variant))});
  };
}

/// Each value is its place in its sequence, so the answer needs no reference.
void check_unfold(const Variant& variant, int width, int before, int after) {
  Random random;
  const Schedule schedule(random, std::vector<int>(5),
                          {{{0, 1}}, {{1, 70}, {2, 1}, {3, 2}, {4, 9}}});
  const int wide = before + width + after;
  const Program program{{{"input", width}, {"output", wide}}, {UnfoldOp{0, before, after, 1}}};
  const auto stage = variant.compile(program, {schedule.limits()});
  for (int step = 0; step < schedule.steps(); ++step) {
    std::vector<float> input;
    std::vector<float> expected;
    for (const Segment& segment : schedule.batch(step).segments) {
      const int count = segment.rows * width;
      for (int place = 1; place <= count; ++place) {
        input.push_back(static_cast<float>(place));
      }
      for (int index = 0; index < segment.rows * wide; ++index) {
        const int place = 1 + index / wide * width - before + index % wide;
        expected.push_back(place >= 1 && place <= count ? static_cast<float>(place) : 0);
      }
    }
    expect_equal(schedule.describe(step), run_mixer(*stage, program, schedule.batch(step), input),
                 expected, wide);
  }
}

Check prepare_accumulated_embed() {
  constexpr int width = 96;
  constexpr int rows = 70;
  Random random;
  const Program program{{{"sums", width}},
                        {EmbedOp{.table = random.matrix(f32, rows, width),
                                 .bias = random.values(width, 0.1F),
                                 .accumulates = true}}};
  const auto play = [=, tokens = random.permutation(rows),
                     earlier =
                         random.values(std::size_t{rows} * width, 0.1F)](const Variant& variant) {
    const auto stage = variant.compile(program, options_for_rows(rows));
    stage->write(0, earlier);
    run_rows(*stage, rows, {}, tokens);
    return read_rows(*stage, 0, rows, width);
  };
  return compare_plays(play, width, [](const Variant& /*variant*/) { return 0x1p-21F; });
}

struct CrossShape {
  int heads = 0;
  int kv_heads = 0;
  int head_width = 0;
  int longest = 0;  ///< Of the memories.
  CacheFormats cache;
};

/// Two layers store three memories each, on stale pages. Then steps of every kind read them.
class CrossTrial {
 public:
  explicit CrossTrial(const CrossShape& shape)
      : cache_(shape.cache),
        width_(shape.heads * shape.head_width),
        stored_width_(2 * shape.kv_heads * shape.head_width),
        memories_(random_, std::vector<int>(3), {{{0, shape.longest}, {1, 1}}, {{2, 64}}}),
        program_{{{"queries", width_}, {"output", width_}, {"keys and values", stored_width_}}} {
    for (const bool stores : {true, false}) {
      for (int layer = 0; layer < layers; ++layer) {
        program_.ops.emplace_back(
            AttentionOp{.input = stores ? 2 : 0,
                        .heads = {.queries = stores ? 0 : shape.heads,
                                  .kv = shape.kv_heads,
                                  .width = shape.head_width,
                                  .scale = 2 / std::sqrt(static_cast<float>(shape.head_width))},
                        .cache = {layer},
                        .mask = stores ? Mask() : MemoryMask{},
                        .output = 1});
      }
    }
    const std::vector<float> values = play(reference_variant());
    const float rounding = cache_.keys == f16 ? 0x1p-10F : 2 * eight_bit_noise;
    expected_ = {width_, values, relative_noise(values, shape.head_width, 3 * rounding)};
  }

  void check(const Variant& variant) const { expect_close("all steps", play(variant), expected_); }

 private:
  static constexpr int layers = 2;

  /// Sequences of `rows` rows each, which attend to one memory.
  struct Readers {
    int memory;
    int sequences = 1;
    int rows = 1;
  };

  [[nodiscard]] std::vector<float> play(const Variant& variant) const {
    StageOptions options{memories_.limits(), cache_};
    options.limits.segments = 8;
    const auto stage = variant.compile(program_, options);
    for (PageId page = 0; page < options.limits.pages; ++page) {
      stage->import_slot({CacheGroup::full, page},
                         stale_page(CacheLayout(program_, cache_).slot_bytes(CacheGroup::full)));
    }
    Random random;
    for (int turn = 0; turn < memories_.steps() * layers; ++turn) {
      const Batch batch = memories_.batch(turn / layers);
      stage->write(2, random.values(static_cast<std::size_t>(batch.rows()) * stored_width_));
      stage->run(batch, {turn % layers, turn % layers + 1});
    }

    // Sizes come back with other memories, so that what a device has captured is replayed.
    const std::vector<std::vector<Readers>> steps{{{0}},
                                                  {{2}},
                                                  {{1}},
                                                  {{0, 5}},
                                                  {{2, 2}, {0, 3}},
                                                  {{1}, {0}, {2, 3}},
                                                  {{0, 1, 70}},
                                                  {{2, 2, 3}, {1}, {0, 1, 4}}};
    std::vector<float> outputs;
    for (const std::vector<Readers>& step : steps) {
      std::vector<Segment> segments;
      std::vector<Segment> memories;
      int rows = 0;
      for (const Readers& readers : step) {
        memories.push_back({rows, readers.sequences * readers.rows,
                            memories_.length(readers.memory), memories_.pages(readers.memory)});
        for (int sequence = 0; sequence < readers.sequences; ++sequence, rows += readers.rows) {
          segments.push_back({rows, readers.rows});
        }
      }
      for (int op = layers; op < 2 * layers; ++op) {
        stage->write(0, random.values(static_cast<std::size_t>(rows) * width_));
        stage->run({.segments = segments, .memories = memories}, {op, op + 1});
        append(outputs, read_rows(*stage, 1, rows, width_));
      }
    }
    return outputs;
  }

  Random random_;
  CacheFormats cache_;
  int width_;
  int stored_width_;
  Schedule memories_;
  Program program_;
  Expected expected_;
};

/// Pre-norm layers that share a cache, whose ops a device may fuse.
Check prepare_layers(WeightFormat format, int width) {
  enum : ActivationId { residual, normalized, heads, attended, hidden };
  constexpr int head_width = 32;
  Random random;
  Program program{{{"residual", width},
                   {"normalized", width},
                   {"heads", 3 * width},
                   {"attended", width},
                   {"hidden", 2 * width}}};
  const auto projection = [&](int rows, int columns, bool bias = true) {
    return Projection{random.matrix(format, rows, columns), random.values(bias ? rows : 0, 0.5F)};
  };
  const auto add_norm = [&] {
    program.ops.emplace_back(NormOp{.input = residual,
                                    .norm = random.norm(width),
                                    .centered = true,
                                    .bias = random.values(width, 0.5F),
                                    .output = normalized});
  };
  const auto add_to_residual = [&](ActivationId input) {
    program.ops.emplace_back(
        LinearOp{.input = input,
                 .projections = {projection(width, program.activations[input].width)},
                 .epilogue = Epilogue::add,
                 .output = residual});
  };
  for (int layer = 0; layer < 2; ++layer) {
    add_norm();
    program.ops.emplace_back(
        LinearOp{.input = normalized,
                 .projections = {projection(width, width), projection(width, width, false),
                                 projection(width, width)},
                 .output = heads});
    program.ops.emplace_back(AttentionOp{.input = heads,
                                         .heads = {.queries = width / head_width,
                                                   .kv = width / head_width,
                                                   .width = head_width,
                                                   .scale = 0.1F},
                                         .cache = {0},
                                         .mask = BidirectionalMask{},
                                         .output = attended});
    add_to_residual(attended);
    add_norm();
    program.ops.emplace_back(LinearOp{.input = normalized,
                                      .projections = {projection(2 * width, width)},
                                      .epilogue = Epilogue::activate,
                                      .nonlinearity = Nonlinearity::gelu_erf,
                                      .output = hidden});
    add_to_residual(hidden);
  }
  add_norm();

  const auto schedule = std::make_shared<Schedule>(
      random, std::vector<int>(5),
      std::vector<Step>{{{0, 70}}, {{1, 1}}, {{2, 3}}, {{3, 1}, {4, 9}}});
  const auto play = [=](const Variant& variant) {
    const auto stage = variant.compile(program, {schedule->limits()});
    Random inputs;
    std::vector<float> outputs;
    for (int step = 0; step < schedule->steps(); ++step) {
      const Batch batch = schedule->batch(step);
      append(outputs, run_mixer(*stage, program, batch,
                                inputs.values(static_cast<std::size_t>(batch.rows()) * width)));
    }
    return outputs;
  };
  // Each of eight products may round its input: to 8 bits, of which the largest is about three
  // deviations, or to 16. Summing in halves may cost as much as 8 bits do.
  return compare_plays(play, width, [=](const Variant& variant) {
    const bool coarse = format_info(format).quantized || variant.sums_in_halves();
    return std::sqrt(8.0F) * (coarse ? 3 * eight_bit_noise : 0x1p-10F);
  });
}

}  // namespace

void add_encoder_cases(std::vector<Case>& cases, Size size) {
  const auto add_unfold = [&](std::string name, int width, int before, int after) {
    cases.push_back({"Unfold", std::move(name), [=]() -> Check {
                       return [=](const Variant& variant) {
                         check_unfold(variant, width, before, after);
                       };
                     }});
  };
  add_unfold("both_sides", 160, 80, 80);
  add_unfold("before", 771, 385, 0);
  add_unfold("whole_rows", 3, 3, 3);
  cases.push_back({"Embed", "accumulated", prepare_accumulated_embed});

  const int longest = size == Size::full ? 1500 : 150;
  cases.push_back(make_case<CrossTrial>("Cross", "w64", CrossShape{3, 3, 64, longest}));
  cases.push_back(make_case<CrossTrial>("Cross", "w32_g3", CrossShape{6, 2, 32, 129}));
  cases.push_back(
      make_case<CrossTrial>("Cross", "w64_Q8_0", CrossShape{2, 2, 64, 128, {q8_0, q8_0}}));

  const int width = size == Size::full ? 544 : 96;
  for (const WeightFormat format : {f16, q8_0}) {
    cases.push_back({"Encoder", std::string(format_info(format).name),
                     [=] { return prepare_layers(format, width); }});
  }
}

}  // namespace kamerton::conformance
