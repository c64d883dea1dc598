#include "backends/xdna/multiplier.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton::xdna {
namespace {

/// The sums of each run that the CPU computes again.
constexpr int samples = 8;

/// The part of a dimension that one tile covers.
struct Extent {
  int first;
  int count;

  Extent(int tile, int tile_size, int total)
      : first(tile * tile_size), count(std::min(tile_size, total - first)) {}
};

}  // namespace

struct Multiplier::Job {
  const TiledWeights& weights;
  std::span<const float> input;
  std::span<float> output;
  int tokens;
};

/// Runs count through row tiles fastest, then column tiles, then token tiles.
struct Multiplier::Run {
  int row_tile;
  int input_tile;
  int column_tile;
  Extent tokens;
  Extent columns;
  Extent rows;
  const TiledWeights::Tile& weights;
  Inputs& inputs;
  Buffer& sums;

  Run(Multiplier& owner, const Job& job, int number)
      : row_tile(number % job.weights.row_tiles()),
        input_tile(number / job.weights.row_tiles()),
        column_tile(input_tile % job.weights.column_tiles()),
        tokens(input_tile / job.weights.column_tiles(), owner.design_.tokens, job.tokens),
        columns(column_tile, owner.design_.columns, job.weights.columns()),
        rows(row_tile, owner.design_.rows, job.weights.rows()),
        weights(job.weights.tile(row_tile, column_tile)),
        inputs(owner.inputs_[input_tile % Kernel::queue_depth]),
        sums(owner.sums_[number % Kernel::queue_depth]) {}
};

// NOLINTNEXTLINE(bugprone-random-generator-seed): the same request must meet the same checks.
Multiplier::Multiplier(const Design& design, Kernel& kernel)
    : design_(design), kernel_(kernel), encoder_(design) {
  for (Inputs& inputs : inputs_) {
    inputs = {kernel.allocate(Operand::inputs), std::vector<float>(design.tokens)};
  }
  for (Buffer& sums : sums_) {
    sums = kernel.allocate(Operand::sums);
  }
}

void Multiplier::multiply(const TiledWeights& weights, std::span<const float> input,
                          std::span<float> output) {
  const Job job{weights, input, output, static_cast<int>(input.size() / weights.columns())};
  KAMERTON_ASSERT(job.tokens > 0 &&
                  std::ssize(output) == std::int64_t{job.tokens} * weights.rows());
  const int runs =
      divide_up(job.tokens, design_.tokens) * weights.column_tiles() * weights.row_tiles();
  int started = 0;
  for (int finished = 0; finished < runs; ++finished) {
    for (; started < std::min(runs, finished + Kernel::queue_depth); ++started) {
      const Run run(*this, job, started);
      if (run.row_tile == 0) {
        pack(job, run);
      }
      kernel_.start(run.inputs.lines, run.weights.lines, run.sums);
    }
    kernel_.wait();
    collect(job, Run(*this, job, finished));
  }
}

void Multiplier::pack(const Job& job, const Run& run) {
  for (int line = 0; line < run.tokens.count; ++line) {
    const std::size_t token = run.tokens.first + line;
    run.inputs.scales[line] = encoder_.encode(
        job.input.subspan(token * job.weights.columns() + run.columns.first, run.columns.count),
        &run.inputs.lines.bytes()[line * design_.line_bytes()]);
  }
  // Lines beyond the batch keep whatever they held, and their sums are never read.
  run.inputs.lines.send(run.tokens.count * design_.line_bytes());
}

void Multiplier::collect(const Job& job, const Run& run) {
  run.sums.fetch(run.tokens.count * design_.sums_bytes());
  check_samples(run);
  for (int line = 0; line < run.tokens.count; ++line) {
    const std::size_t token = run.tokens.first + line;
    const std::span<float> totals =
        job.output.subspan(token * job.weights.rows() + run.rows.first, run.rows.count);
    if (run.column_tile == 0) {
      std::ranges::fill(totals, 0.0F);
    }
    add_sums(design_.element, &run.sums.bytes()[line * design_.sums_bytes()],
             run.inputs.scales[line], run.weights.scales.data(), totals);
  }
}

void Multiplier::check_samples(const Run& run) {
  for (int sample = 0; sample < samples; ++sample) {
    const std::size_t line = random_() % run.tokens.count;
    const auto row = static_cast<int>(random_() % run.rows.count);
    const double sum = sum_at(design_.element, &run.sums.bytes()[line * design_.sums_bytes()], row);
    if (!is_dot_product(design_, &run.inputs.lines.bytes()[line * design_.line_bytes()],
                        &run.weights.lines.bytes()[row * design_.line_bytes()], sum)) {
      throw DeviceError("the NPU gave a wrong answer in a layer");
    }
  }
}

}  // namespace kamerton::xdna
