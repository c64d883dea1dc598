#include "backends/xdna/known_answer.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "backends/xdna/encoding.h"
#include "base/error.h"

namespace kamerton::xdna {
namespace {

/// Fills a buffer, and returns its values.
std::vector<float> fill(const Design& design, Buffer& buffer, std::minstd_rand& random) {
  // These stay exact where a design emulates bfloat16 with a shared exponent.
  const int largest = design.element == Element::int8 ? 127 : 15;
  std::vector<float> values(buffer.bytes().size() / design.line_bytes() * design.columns);
  for (float& value : values) {
    value = static_cast<float>(static_cast<int>(random() % (2 * largest + 1)) - largest);
  }
  store_elements(design.element, values, buffer.bytes().data());
  buffer.send();
  return values;
}

}  // namespace

// Freivalds' check takes quadratic time: sums * probe must equal inputs * (weights' * probe). All
// its terms are whole numbers that a double holds exactly.
void check_known_answer(const Design& design, Kernel& kernel) {
  Buffer inputs = kernel.allocate(Operand::inputs);
  Buffer weights = kernel.allocate(Operand::weights);
  Buffer sums = kernel.allocate(Operand::sums);
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): it must repeat.
  const std::vector<float> input_values = fill(design, inputs, random);
  const std::vector<float> weight_values = fill(design, weights, random);
  kernel.start(inputs, weights, sums);

  std::vector<double> probe(design.rows);
  std::ranges::generate(probe, [&] { return static_cast<double>(1 + random() % 4096); });
  std::vector<double> folded(design.columns);
  for (std::size_t index = 0; index < weight_values.size(); ++index) {
    folded[index % design.columns] += weight_values[index] * probe[index / design.columns];
  }

  kernel.wait();
  sums.fetch(sums.bytes().size());
  for (int token = 0; token < design.tokens; ++token) {
    double answer = 0;
    for (int row = 0; row < design.rows; ++row) {
      answer +=
          probe[row] * sum_at(design.element, &sums.bytes()[token * design.sums_bytes()], row);
    }
    if (answer != std::inner_product(folded.begin(), folded.end(),
                                     &input_values[token * folded.size()], 0.0)) {
      throw DeviceError(
          "the NPU gave a wrong answer to a known product; check that {} describes the design, "
          "and that it was built with b_col_maj=1",
          design.manifest.string());
    }
  }
}

}  // namespace kamerton::xdna
