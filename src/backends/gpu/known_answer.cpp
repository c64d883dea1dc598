#include "backends/gpu/known_answer.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/error.h"

namespace kamerton::gpu {
namespace {

/// Against the length of a row of weights. Rounding the inputs to bytes costs about a tenth of it.
constexpr double tolerance = 0.025;

std::vector<float> random_values(std::size_t count, float least, float most) {
  std::minstd_rand engine(count);
  std::uniform_real_distribution<float> uniform(least, most);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return uniform(engine); });
  return values;
}

struct Answer {
  double value = 0;
  double bound = 0;
};

Answer multiply(std::span<const float> weights, std::span<const float> norm,
                std::span<const float> input) {
  double sum = 0;
  double weight_squares = 0;
  double input_squares = 0;
  for (std::size_t column = 0; column < weights.size(); ++column) {
    const double weight = weights[column];
    sum += weight * norm[column] * input[column];
    weight_squares += weight * weight;
    input_squares += input[column] * input[column];
  }
  const double factor = std::sqrt(static_cast<double>(weights.size()) / input_squares);
  return {sum * factor, tolerance * std::sqrt(weight_squares) * factor};
}

}  // namespace

void check_known_answer(Resources& resources, const ProductKernel& kernel, const MatrixParts& parts,
                        const Matrix& matrix, int tile_size) {
  const Matrix::Piece& piece = matrix.pieces.front();
  const std::size_t width = matrix.width;
  const int rows = std::min<int>(piece.rows, tile_rows);
  const std::vector<float> norm = random_values(width, 0.5F, 1);
  const std::vector<float> inputs = random_values(width * tile_size, -1, 1);
  std::vector<float> results(static_cast<std::size_t>(rows) * tile_size, NAN);

  Queue& queue = *resources.queue();
  const auto send = [&](std::span<const float> values) {
    Buffer buffer = resources.context().allocate(values.size_bytes());
    queue.write(buffer, 0, std::as_bytes(values));
    queue.finish();
    return buffer;
  };
  const Buffer norm_buffer = send(norm);
  const Buffer input = send(inputs);
  const Buffer output = send(results);
  const Buffer rounded =
      resources.context().allocate(kernel.rounder ? rounded_bytes(tile_size, matrix.width) : 0);
  const Buffer no_bias;
  const ProductBuffers buffers{no_bias, norm_buffer, input, rounded, output};
  const ProductShape shape{.width = matrix.width,
                           .rows = rows,
                           .output_width = rows,
                           .tokens = tile_size,
                           .tokens_per_input = 1,
                           .finish = finish_store};
  if (kernel.rounder) {
    kernel.round_input(queue, buffers, shape);
  }
  kernel.launch(queue, piece, buffers, {}, shape);
  queue.read(output, 0, std::as_writable_bytes(std::span(results)));
  queue.finish();

  // Every row meets two tokens, and every token some rows.
  std::vector<float> weights(width);
  const std::span unpadded = std::span(weights).first(parts.tensors.front().columns());
  for (int index = 0; index < std::max(rows, tile_size); ++index) {
    const int row = index % rows;
    decode_weights(matrix.format, parts.row(0, row), unpadded, parts.scale_of(0, row));
    for (const int token : {index % tile_size, (7 * index + 3) % tile_size}) {
      const auto [value, bound] = multiply(weights, norm, std::span(inputs).subspan(token * width));
      const float result = results[token * rows + row];
      if (std::isfinite(value) && !(std::abs(result - value) <= bound)) {
        throw DeviceError("it gives {:.4g} where the answer is {:.4g}", result, value);
      }
    }
  }
}

}  // namespace kamerton::gpu
