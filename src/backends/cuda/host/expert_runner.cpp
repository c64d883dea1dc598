#include "backends/cuda/host/expert_runner.h"

#include <algorithm>
#include <span>
#include <utility>

namespace kamerton::cuda {
namespace {

constexpr int gate_tiles = InputBlock::columns / tile_rows;
/// A task of the down matrix reads about this many tiles.
constexpr int down_task_tiles = 32;

int count_column_tiles(int columns) {
  return divide_up(columns, tile_columns);
}

std::size_t count_blocks(int columns) {
  return round_up(columns, tile_columns) / InputBlock::columns;
}

}  // namespace

/// The two rounds of a request. A task takes some rows of one expert through all its tokens, so
/// those after the first find the weights in the core's cache.
class ExpertRunner::Request {
 public:
  Request(const TileKernels& kernels, const Mailbox& mailbox)
      : kernels_(kernels), mailbox_(mailbox), experts_(*mailbox.header->experts) {}

  [[nodiscard]] const float* route(int token) const {
    return mailbox_.routes + std::ptrdiff_t{token} * (2 * experts_.used + 1);
  }

  [[nodiscard]] InputBlock gate(const Pair& pair, int block) const {
    GateTask task{.gating = experts_.gating,
                  .gated = experts_.gated,
                  .factor = route(pair.token)[2L * experts_.used],
                  .weight = weight(pair)};
    for (int index = experts_.gated ? 0 : 1; index < 2; ++index) {
      const HostedExperts::Matrix& matrix = experts_.matrices[index];
      multiply(pair, matrix, experts_.width, {block * gate_tiles, gate_tiles},
               mailbox_.inputs + pair.token * count_blocks(experts_.width),
               task.sums[index].data());
      if (const float* bias = bias_of(pair, matrix)) {
        std::copy_n(bias + std::ptrdiff_t{block} * InputBlock::columns, InputBlock::columns,
                    task.biases[index].data());
      }
    }
    return kernels_.gate(task);
  }

  void down(const Pair& pair, int first_tile, int tiles, const InputBlock* hidden) const {
    const HostedExperts::Matrix& matrix = experts_.matrices[2];
    const std::ptrdiff_t first = std::ptrdiff_t{first_tile} * tile_rows;
    const std::ptrdiff_t number = std::ptrdiff_t{pair.token} * experts_.used + pair.rank;
    float* sums = mailbox_.results + number * experts_.width + first;
    const float* bias = bias_of(pair, matrix);
    for (int row = 0; row < tiles * tile_rows; ++row) {
      sums[row] = bias != nullptr ? bias[first + row] * weight(pair) : 0;
    }
    multiply(pair, matrix, experts_.hidden, {first_tile, tiles}, hidden, sums);
  }

 private:
  [[nodiscard]] float weight(const Pair& pair) const {
    return route(pair.token)[experts_.used + pair.rank];
  }

  [[nodiscard]] const std::byte* record(const Pair& pair) const {
    return experts_.records + pair.expert * experts_.record_bytes;
  }

  [[nodiscard]] const float* bias_of(const Pair& pair, const HostedExperts::Matrix& matrix) const {
    return matrix.bias_offset ? reinterpret_cast<const float*>(record(pair) + *matrix.bias_offset)
                              : nullptr;
  }

  /// `tiles` are the first row of tiles, and how many.
  void multiply(const Pair& pair, const HostedExperts::Matrix& matrix, int columns,
                std::pair<int, int> tiles, const InputBlock* input, float* sums) const {
    kernels_.multiply({.format = matrix.format,
                       .matrix = record(pair) + matrix.offset,
                       .tile_bytes = matrix.tile_bytes,
                       .column_tiles = count_column_tiles(columns),
                       .order = matrix.order,
                       .first_tile = tiles.first,
                       .tiles = tiles.second,
                       .input = input,
                       .sums = sums});
  }

  const TileKernels& kernels_;
  const Mailbox& mailbox_;
  const HostedExperts& experts_;
};

ExpertRunner::ExpertRunner(const TileKernels& kernels, cpu::ThreadPlan plan)
    : kernels_(kernels), pool_(std::move(plan)) {}

void ExpertRunner::run(const Mailbox& mailbox) {
  const HostedExperts& experts = *mailbox.header->experts;
  const Request request(kernels_, mailbox);
  pairs_.clear();
  for (int token = 0; token < mailbox.header->tokens; ++token) {
    for (int rank = 0; rank < experts.used; ++rank) {
      if (const float expert = request.route(token)[rank]; expert >= 0) {
        pairs_.push_back({static_cast<int>(expert), token, rank});
      }
    }
  }
  std::ranges::sort(pairs_, {}, &Pair::expert);
  expert_starts_.clear();
  for (int index = 0; index < std::ssize(pairs_); ++index) {
    if (index == 0 || pairs_[index].expert != pairs_[index - 1].expert) {
      expert_starts_.push_back(index);
    }
  }
  const auto expert_count = static_cast<int>(expert_starts_.size());
  expert_starts_.push_back(static_cast<int>(pairs_.size()));

  // Calls `function(pair, hidden row, part)` for each part of each pair.
  const std::size_t hidden_blocks = count_blocks(experts.hidden);
  const auto for_parts = [&](int parts, const auto& function) {
    pool_.run(pool_.plan().decode, expert_count * parts, [&](int task, int /*thread*/) {
      for (int pair = expert_starts_[task / parts]; pair < expert_starts_[task / parts + 1];
           ++pair) {
        function(pairs_[pair], &hidden_[pair * hidden_blocks], task % parts);
      }
    });
  };

  hidden_.assign(pairs_.size() * hidden_blocks, InputBlock{});
  for_parts(experts.hidden / InputBlock::columns,
            [&](const Pair& pair, InputBlock* hidden, int block) {
              hidden[block] = request.gate(pair, block);
            });
  const int row_tiles = experts.width / tile_rows;
  const int step = divide_up(down_task_tiles, count_column_tiles(experts.hidden));
  for_parts(divide_up(row_tiles, step), [&](const Pair& pair, InputBlock* hidden, int part) {
    request.down(pair, part * step, std::min(step, row_tiles - part * step), hidden);
  });
}

}  // namespace kamerton::cuda
