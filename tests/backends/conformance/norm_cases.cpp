#include <array>

#include "backends/conformance/data.h"
#include "backends/conformance/stock_trial.h"

namespace kamerton::conformance {
namespace {

enum class Target { other, in_place, accumulated };

struct NormShape {
  int width = 0;
  Target target = Target::other;
  bool centered = false;
  bool bias = false;
  int stretches = 1;
  float kept = 1;
  Size size = Size::full;
};

StockTrial make_norm_trial(const NormShape& shape) {
  constexpr std::array magnitudes{1.0F, 0.01F, 0.0F, 3000.0F};
  Random random;
  const NormOp op{.input = 0,
                  .norm = random.norm(shape.width),
                  .centered = shape.centered,
                  .bias = random.values(shape.bias ? shape.width : 0, 0.5F),
                  .accumulates = shape.target == Target::accumulated,
                  .kept = shape.kept,
                  .output = shape.target == Target::in_place ? 0 : 1,
                  .stretches = shape.stretches};
  StockTrial trial{.program = {{{"input", shape.width}, {"output", shape.width}}, {op}},
                   .stock = 11,
                   .output = op.output,
                   .row_counts = usual_row_counts(shape.size)};
  for (int row = 0; row < trial.stock; ++row) {
    const float magnitude = magnitudes[row % magnitudes.size()];
    for (const float value : random.values(shape.width, magnitude)) {
      trial.inputs[op.input].push_back(value + magnitude * static_cast<float>(row % 3));
    }
  }
  const std::size_t count = trial.inputs[op.input].size();
  trial.inputs.try_emplace(
      op.output, op.accumulates ? random.values(count) : std::vector(count, not_a_number));
  trial.ask_reference();
  trial.expected.noise = relative_noise(trial.expected.values, shape.width, 0x1p-17F);
  return trial;
}

}  // namespace

void add_norm_cases(std::vector<Case>& cases, Size size) {
  const auto add = [&](std::string name, NormShape shape) {
    shape.size = size;
    cases.push_back(make_stock_case("Norm", std::move(name), make_norm_trial, shape));
  };
  add("rms", {172});
  add("rms_in_place", {32, Target::in_place, false, true});
  add("rms_accumulated", {size == Size::full ? 5376 : 1152, Target::accumulated});
  add("layer", {33, Target::other, true});
  add("layer_in_place", {384, Target::in_place, true, true});
  add("layer_accumulated", {96, Target::accumulated, true, true});
  add("rms_kept", {.width = 704, .target = Target::accumulated, .kept = 0.3F});
  add("rms_stretches", {.width = 5 * 256, .target = Target::accumulated, .stretches = 5});
  add("rms_stretches_stored", {.width = size == Size::full ? 4 * 2560 : 4 * 160, .stretches = 4});
  add("rms_stretches_in_place", {.width = 8 * 512, .target = Target::in_place, .stretches = 8});
  add("layer_stretches", {.width = 3 * 37, .centered = true, .bias = true, .stretches = 3});
}

}  // namespace kamerton::conformance
