// Subsample, RelativeAttention and GluConv, which all work in 32-bit floats.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/conformance/compare.h"
#include "backends/conformance/data.h"
#include "backends/conformance/suite.h"

namespace kamerton::conformance {
namespace {

/// One op, whose output is the last activation, over whole sequences.
struct ConformerSetup {
  Program program;
  std::vector<int> lengths;
  std::vector<std::vector<float>> inputs;  ///< By activation.

  [[nodiscard]] int rows() const { return std::reduce(lengths.begin(), lengths.end()); }

  void draw_inputs(Random& random) {
    for (const Activation& activation : program.activations) {
      inputs.push_back(random.values(static_cast<std::size_t>(rows()) * activation.width));
    }
  }
};

class ConformerTrial {
 public:
  explicit ConformerTrial(const std::function<ConformerSetup(Random&)>& make) {
    Random random;
    setup_ = make(random);
    setup_.program.validate();
    expected_ = {setup_.program.activations.back().width, run(reference_variant())};
    // Sums of up to 256 terms, three deep, or an exponential of such a sum.
    expected_.noise = relative_noise(expected_.values, expected_.width, 0x1p-18F);
  }

  void check(const Variant& variant) const { expect_close("output", run(variant), expected_); }

 private:
  [[nodiscard]] std::vector<float> run(const Variant& variant) const {
    StageOptions options = options_for_rows(setup_.rows());
    options.limits.segments = static_cast<int>(setup_.lengths.size());
    const std::unique_ptr<Stage> stage = variant.compile(setup_.program, options);
    std::vector<Segment> segments;
    for (int row = 0; const int length : setup_.lengths) {
      segments.push_back({.first_row = row, .rows = length});
      row += length;
    }
    const auto output = static_cast<ActivationId>(setup_.inputs.size() - 1);
    for (ActivationId id = 0; id <= output; ++id) {
      stage->write(id, setup_.inputs[id]);
    }
    stage->run({.segments = segments});
    return read_rows(*stage, output, setup_.rows(), setup_.program.activations.back().width);
  }

  ConformerSetup setup_;
  Expected expected_;
};

/// Its rows have the recording end at each frame from the middle one on, and the first starts
/// there.
ConformerSetup make_subsampling(Random& random, int bins, int channels) {
  SubsampleOp op{.input = 0, .bins = bins, .output = 1};
  const auto draw = [&](auto& parts, std::size_t depth) {
    for (auto& [weights, bias] : parts) {
      weights = random.values(depth * channels, 1 / std::sqrt(static_cast<float>(depth)));
      bias = random.values(channels, 0.3F);
    }
  };
  draw(op.filters, SubsampleOp::taps);
  draw(op.mixers, channels);
  constexpr int middle = SubsampleOp::frames / 2;
  const int width = SubsampleOp::frames * bins + SubsampleOp::flags;
  ConformerSetup setup{
      {{{"input", width}, {"output", channels * bins / SubsampleOp::factor}}, {op}},
      {SubsampleOp::factor + 1}};
  setup.draw_inputs(random);
  for (int row = 0; row < setup.rows(); ++row) {
    const auto values = std::span(setup.inputs[0]).subspan(static_cast<std::size_t>(row) * width);
    for (int frame = 0; frame < SubsampleOp::frames; ++frame) {
      const bool present = row == 0 ? frame >= middle : frame < middle + row;
      values[SubsampleOp::frames * bins + frame] = present ? 1 : 0;
      std::fill_n(&values[static_cast<std::size_t>(frame) * bins], present ? 0 : bins, 0.0F);
    }
  }
  return setup;
}

ConformerSetup make_relative_heads(Random& random, int heads, int width) {
  const int all = heads * width;
  ConformerSetup setup{{{{"input", 3 * all}, {"behind", all}, {"ahead", all}, {"output", all}},
                        {RelativeAttentionOp{0, 1, 2, random.values(all), random.values(all), heads,
                                             width, 1 / std::sqrt(static_cast<float>(width)), 3}}},
                       {75, 1, 32, 2, 17}};
  setup.draw_inputs(random);
  return setup;
}

ConformerSetup make_glu_filter(Random& random, int channels, int taps) {
  ConformerSetup setup{
      {{{"input", 2 * channels}, {"output", channels}},
       {GluConvOp{0, taps, random.values(static_cast<std::size_t>(taps) * channels),
                  random.values(channels), 1}}},
      {3, 21, 1, 1, 9}};
  setup.draw_inputs(random);
  return setup;
}

}  // namespace

void add_conformer_cases(std::vector<Case>& cases, Size size) {
  const auto add = [&](std::string name, auto make, int first, int second) {
    cases.push_back(make_case<ConformerTrial>(
        "Conformer", std::move(name), [=](Random& random) { return make(random, first, second); }));
  };
  add("subsample_narrow", make_subsampling, 24, 44);
  if (size == Size::full) {
    add("subsample", make_subsampling, 128, 256);
  }
  add("attention", make_relative_heads, 2, 64);
  add("attention_narrow", make_relative_heads, 3, 20);
  add("convolution", make_glu_filter, 512, 9);
  add("convolution_narrow", make_glu_filter, 44, 3);
}

}  // namespace kamerton::conformance
