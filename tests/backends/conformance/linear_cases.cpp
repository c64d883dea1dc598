#include <algorithm>
#include <array>
#include <cmath>

#include "backends/conformance/compare.h"
#include "backends/conformance/data.h"
#include "backends/conformance/stock_trial.h"

namespace kamerton::conformance {
namespace {

using enum WeightFormat;
using enum Epilogue;

constexpr ActivationId input_id = 0;
constexpr ActivationId output_id = 1;
constexpr ActivationId factors_id = 2;
constexpr int first_factor = 24;
constexpr int group_width = 32;
constexpr float outlier_value = 100'000;

struct MatrixShape {
  WeightFormat format;
  int rows;
  bool bias = false;
};

struct LinearShape {
  int width = 0;
  std::vector<MatrixShape> matrices;
  Epilogue epilogue = store;
  bool norm = false;
  Nonlinearity nonlinearity = Nonlinearity::silu;
  bool outlier = false;
  /// The device may throw UnsupportedError instead, since no common model has this shape.
  bool optional = false;
  /// As large as a real model's, so run on fewer rows.
  bool large = false;
  bool factors = false;
  Size size = Size::full;
};

Program program_of(const LinearOp& op) {
  int width = 0;
  for (const Projection& projection : op.projections) {
    width = (op.epilogue == store ? width : 0) + static_cast<int>(projection.weights.rows());
  }
  const auto input_width = static_cast<int>(op.projections.front().weights.columns());
  return {{{"input", input_width}, {"output", width}, {"factors", 2 * first_factor + width}}, {op}};
}

/// The length of the error that rounding each group to 8 bits leaves in a normalised input.
float input_noise(std::span<const float> input, const std::optional<RmsNorm>& norm) {
  double squares = 0;
  for (std::size_t first = 0; first < input.size(); first += group_width) {
    double largest = 0;
    for (std::size_t i = first; i < std::min(input.size(), first + group_width); ++i) {
      largest = std::max<double>(largest, std::abs(input[i] * (norm ? norm->weight[i] : 1)));
    }
    squares += group_width * largest * largest;
  }
  const float divisor = norm ? std::hypot(root_mean_square(input), std::sqrt(norm->epsilon)) : 1;
  return static_cast<float>(std::sqrt(squares)) * eight_bit_noise / divisor;
}

/// For each output of the projections, how much its weights magnify the input's noise. A kernel
/// may count quantised weights from their lowest level instead of from zero, which doubles it.
std::vector<float> weight_gains(const LinearOp& op) {
  std::vector<float> gains;
  for (const auto& [weights, bias, terms] : op.projections) {
    const float factor = format_info(weights.format).quantized ? 2 : 1;
    std::vector<float> sample(std::min<std::int64_t>(weights.columns(), 1024));
    for (std::int64_t row = 0; row < weights.rows(); ++row) {
      weights.decode_row(row, sample);
      gains.push_back(factor * root_mean_square(sample));
    }
  }
  return gains;
}

/// One Linear op at many row counts.
class LinearTrial {
 public:
  explicit LinearTrial(const LinearShape& shape)
      : shape_(shape), stock_(shape.large || shape.size == Size::small ? 11 : 67) {
    Random random;
    LinearOp op{.input = input_id,
                .epilogue = shape.epilogue,
                .nonlinearity = shape.nonlinearity,
                .output = output_id};
    if (shape.norm) {
      op.norm = random.norm(shape.width);
    }
    for (const auto& [format, rows, bias] : shape.matrices) {
      op.projections.push_back(
          {random.matrix(format, rows, shape.width), random.values(bias ? rows : 0, 0.5F)});
    }
    if (shape.factors) {
      op.factors = Columns{factors_id, first_factor};
    }
    trial_ = {.program = program_of(op), .stock = stock_, .output = output_id};
    make_inputs(random);
    trial_.ask_reference();
    derive_noise(op);
  }

  void check(const Variant& variant) const {
    StockTrial trial = trial_;
    trial.row_counts = row_counts(variant.device->info().kind);
    try {
      trial.check(variant);
    } catch (const UnsupportedError&) {
      if (!shape_.optional) {
        throw;
      }
    }
  }

 private:
  [[nodiscard]] std::vector<int> row_counts(DeviceKind kind) const {
    if (shape_.large) {
      return kind == DeviceKind::gpu ? std::vector{1, 2, 8, 17, 64, 257} : std::vector{1, 3, 17};
    }
    return usual_row_counts(shape_.size);
  }

  void make_inputs(Random& random) {
    constexpr std::array magnitudes{1.0F, 0.5F, 0.01F, 2.0F, 1.0F, 30.0F};
    const int width = trial_.program.activations[output_id].width;
    constexpr int zero_row = 7;
    constexpr int last_column_row = 10;
    for (int row = 0; row < stock_; ++row) {
      const float magnitude = row == zero_row ? 0 : magnitudes[row % magnitudes.size()];
      std::vector<float> input = random.values(shape_.width, magnitude);
      std::vector<float> before = random.values(width);
      if (row == last_column_row) {
        // However wide the matrix, its last column cannot hide among the others here.
        std::ranges::fill(input, 0);
        input.back() = 3;
      }
      if (shape_.outlier && row % 2 == 1) {
        input[random.below(shape_.width)] = row % 4 == 1 ? outlier_value : -outlier_value;
      } else if (shape_.outlier) {
        before[random.below(width)] = outlier_value;
      }
      if (shape_.epilogue != add) {
        std::ranges::fill(before, not_a_number);
      }
      append(trial_.inputs[input_id], input);
      append(trial_.inputs[output_id], before);
      // None is above 1, so they add no noise.
      for (int column = 0; shape_.factors && column < 2 * first_factor + width; ++column) {
        trial_.inputs[factors_id].push_back(random.between(-1, 1));
      }
    }
  }

  /// The projections side by side, before any epilogue.
  [[nodiscard]] std::vector<float> projections(LinearOp op) const {
    op.epilogue = store;
    StockTrial trial{program_of(op), stock_, {*trial_.inputs.find(input_id)}, output_id};
    trial.ask_reference();
    return trial.expected.values;
  }

  void derive_noise(const LinearOp& op) {
    const std::vector<float> gains = weight_gains(op);
    const std::size_t width = trial_.expected.width;
    const bool gated = op.epilogue == gate;
    const std::vector<float> halves = gated ? projections(op) : std::vector<float>();
    for (std::size_t row = 0; std::cmp_less(row, stock_); ++row) {
      const float noise = input_noise(
          std::span(trial_.inputs[input_id]).subspan(row * shape_.width, shape_.width), op.norm);
      for (std::size_t column = 0; column < width; ++column) {
        float deviation = noise * gains[column];
        if (gated) {
          // Each factor's error is scaled by the other factor, as far as that may itself be off.
          // Neither nonlinearity exceeds its argument, or has a slope much above 1.
          const float first = std::abs(halves[2 * row * width + column]);
          const float second = std::abs(halves[(2 * row + 1) * width + column]);
          const float second_deviation = noise * gains[width + column];
          deviation =
              std::hypot(deviation * (second + 3 * second_deviation), first * second_deviation) +
              0x1p-11F * first * second;
        }
        const float value = trial_.expected.values[row * width + column];
        if (op.nonlinearity == Nonlinearity::squared_relu) {
          // Its slope is twice its argument, as far as that may itself be off.
          deviation *= 2 * (std::sqrt(value) + 3 * deviation);
        }
        trial_.expected.noise.push_back(deviation + 0x1p-20F * std::abs(value));
      }
    }
  }

  LinearShape shape_;
  int stock_;
  StockTrial trial_;
};

}  // namespace

void add_linear_cases(std::vector<Case>& cases, Size size) {
  const auto add_case = [&](std::string name, LinearShape shape) {
    shape.size = size;
    if (size == Size::full || !shape.large) {
      cases.push_back(make_case<LinearTrial>("Linear", std::move(name), shape));
    }
  };
  for (const FormatInfo& info : weight_formats()) {
    const WeightFormat format = info.format;
    const std::string name(info.name);
    const bool wide_blocks = info.block_weights > group_width;
    const int narrow = wide_blocks ? 256 : 96;
    add_case(name + "_store", {wide_blocks ? 768 : 416,
                               {{format, 67, true}, {format, 33}, {format, 16, true}},
                               store,
                               true});
    if (info.coded && size == Size::small) {
      continue;
    }
    add_case(name + "_gate", {wide_blocks ? 512 : 576, {{format, 99}, {format, 99}}, gate, true});
    add_case(name + "_add", {wide_blocks ? 1280 : 1120, {{format, 128}}, add});
    add_case(name + "_outlier",
             {.width = narrow, .matrices = {{format, 51, true}}, .epilogue = add, .outlier = true});
  }

  constexpr Nonlinearity silu = Nonlinearity::silu;
  constexpr Nonlinearity gelu = Nonlinearity::gelu;
  add_case("mixed_k", {512, {{q4_k, 128}, {q5_k, 32}, {q6_k, 32}}, store, true});
  add_case("mixed_coded", {512, {{iq2_s, 80}, {iq4_nl, 32}, {q2_k, 19}}, store, true});
  add_case("mixed_kinds", {256, {{iq3_s, 48}, {q4_k, 32, true}, {mxfp4, 16}}, store, true});
  add_case("mixed_narrow", {384, {{ptq1_0, 40}, {nvfp4, 21}, {q1_0, 35}, {nvfp4, 16}}, store});
  add_case("mixed_narrow_gate", {320, {{nvfp4, 77}, {q2_0, 77}}, gate, true});
  add_case("mixed_coded_gate", {256, {{iq1_m, 77}, {iq4_xs, 77}}, gate, true});
  add_case("mixed_simple", {160, {{q5_0, 47, true}, {q8_0, 5, true}, {q4_1, 21, true}}});
  add_case("mixed_float", {256, {{f16, 35}, {q4_0, 64, true}, {bf16, 9}}, store, true});
  add_case("mixed_gate", {256, {{q4_k, 77}, {q6_k, 77}}, gate, true});
  add_case("mixed_float_gate", {96, {{q8_0, 40, true}, {f32, 40}}, gate});
  add_case("gelu_bias", {224, {{q4_0, 96, true}, {q4_0, 96, true}}, gate, false, gelu});
  add_case("gelu_float", {64, {{f16, 33}, {f16, 33, true}}, gate, true, gelu});
  add_case("norm_add", {256, {{q6_k, 65, true}}, add, true});
  add_case("one_block", {32, {{q4_0, 1}}});
  add_case("tall", {64, {{q8_0, size == Size::full ? 2051 : 259}}, store, true});
  add_case("outlier_norm", {512, {{q4_k, 48}, {f16, 17}}, store, true, silu, true});
  add_case("outlier_gate", {128, {{q4_0, 64}, {q4_0, 64}}, gate, false, silu, true});
  add_case("four_mixed", {512, {{q5_k, 256}, {q4_k, 128}, {q8_0, 32}, {f32, 32}}, store, true});
  add_case("four_float", {256, {{q6_k, 192}, {q4_k, 64}, {f16, 32}, {bf16, 32}}, store, true});
  add_case("four_alike", {96, {{q8_0, 160}, {q8_0, 96, true}, {q8_0, 6}, {q8_0, 6, true}}});
  constexpr Nonlinearity gelu_erf = Nonlinearity::gelu_erf;
  add_case("activate_erf", {384, {{q8_0, 131, true}}, activate, false, gelu_erf});
  add_case("activate_erf_float", {96, {{f16, 64, true}}, activate, false, gelu_erf});
  add_case("activate_silu", {256, {{q4_k, 48}}, activate, true});
  constexpr Nonlinearity squared_relu = Nonlinearity::squared_relu;
  add_case("activate_squared_relu", {288, {{q5_0, 116}}, activate, true, squared_relu});
  add_case("activate_squared_relu_float", {96, {{f16, 70, true}}, activate, true, squared_relu});
  add_case("gate_erf", {64, {{q4_0, 40}, {q4_0, 40}}, gate, true, gelu_erf});
  for (const WeightFormat format : {q8_0, f32}) {
    add_case(fmt::format("factors_{}", format_info(format).name), {.width = 96,
                                                                   .matrices = {{format, 160}},
                                                                   .epilogue = activate,
                                                                   .nonlinearity = gelu,
                                                                   .factors = true});
  }
  add_case("ragged_width",
           {.width = 172, .matrices = {{f16, 37}, {f32, 8}}, .norm = true, .optional = true});

  const auto add_large = [&](std::string name, LinearShape shape) {
    shape.large = true;
    add_case(std::move(name), std::move(shape));
  };
  add_large("large_qkv", {4096, {{q4_k, 4096}, {q4_k, 1024}, {q6_k, 1024}}, store, true});
  add_large("large_gate", {4096, {{q4_k, 14336}, {q4_k, 14336}}, gate, true});
  add_large("large_down", {14336, {{q6_k, 4096}}, add});
  add_large("large_down_Q4_0", {8960, {{q4_0, 1536}}, add});
  add_large("large_down_IQ2_XS", {8960, {{iq2_xs, 1536}}, add});
  add_large("large_down_F16", {29568, {{f16, 136}}, add});
  add_large("large_vocabulary", {576, {{q8_0, 32003}}, store, true});
  // Its input is more than the 64 KiB of shared memory that some GPUs give a block.
  add_large("large_input", {53248, {{q4_k, 48}}, add});
}

}  // namespace kamerton::conformance
