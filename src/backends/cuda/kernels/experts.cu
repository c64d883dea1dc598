// Sorting a batch by expert, and putting its results back together.

#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/piece.cuh"
#include "backends/cuda/kernels/scan.cuh"

namespace kamerton::cuda {
namespace {

struct SortArguments {
  ExpertChoice choice;
  int pairs;
  int experts;
  int block_tokens;
  ExpertOrder order;
  const int* slots;
};

/// A counting sort by one block, with a thread for each expert. The order within an expert varies
/// from run to run, but no row's result depends on its place.
__global__ void __launch_bounds__(max_experts) sort_kernel(const SortArguments arguments) {
  __shared__ int counts[max_experts];
  const ExpertChoice& choice = arguments.choice;
  const ExpertOrder& order = arguments.order;
  const auto expert_of = [&](int pair) {
    return choice.expert(pair / choice.used, pair % choice.used);
  };
  const int expert = threadIdx.x;
  counts[expert] = 0;
  start_next_kernel();
  await_inputs();
  for (int row = threadIdx.x; row < ExpertOrder::most_rows(arguments.pairs, arguments.experts);
       row += max_experts) {
    order.row_tokens[row] = -1;
    order.row_experts[row] = -1;
  }
  __syncthreads();
#pragma unroll 4
  for (int pair = threadIdx.x; pair < arguments.pairs; pair += max_experts) {
    atomicAdd(&counts[expert_of(pair)], 1);
  }
  __syncthreads();

  const auto slot_of = [&](int chosen) {
    return arguments.slots != nullptr ? arguments.slots[chosen] : chosen;
  };
  const int count = counts[expert] > 0 && slot_of(expert) >= 0 ? counts[expert] : 0;
  const int first_row = scan_block(round_up(count, 8)).x;
  const int2 blocks = scan_block(divide_up(count, arguments.block_tokens));
  for (int block = 0; block * arguments.block_tokens < count; ++block) {
    order.blocks[blocks.x + block] = {first_row + block * arguments.block_tokens, first_row + count,
                                      slot_of(expert)};
  }
  *order.block_count = blocks.y;
  counts[expert] = first_row;
  __syncthreads();
#pragma unroll 4
  for (int pair = threadIdx.x; pair < arguments.pairs; pair += max_experts) {
    const int chosen = expert_of(pair);
    const int slot = slot_of(chosen);
    const int row = slot >= 0 ? atomicAdd(&counts[chosen], 1) : -1;
    order.places[pair] = row;
    if (row >= 0) {
      order.row_tokens[row] = pair / choice.used;
      order.row_experts[row] = slot;
    }
  }
}

struct CombineArguments {
  ExpertChoice choice;
  const int* places;
  const float* results;
  float* output;
  int width;
  bool accumulates;
};

constexpr int combine_threads = 128;

__global__ void combine_kernel(const CombineArguments arguments) {
  const ExpertChoice& choice = arguments.choice;
  const int token = blockIdx.x;
  const int column = (blockIdx.y * combine_threads + threadIdx.x) * 8;
  const auto load = [&](const float* rows, std::size_t row) {
    return Piece::load(rows + row * arguments.width, column, arguments.width);
  };
  start_next_kernel();
  await_inputs();
  Piece sum = arguments.accumulates ? load(arguments.output, token) : Piece{};
  if (choice.shared != nullptr) {
    sum.add(load(choice.shared, token), choice.weight(token, choice.used));
  }
#pragma unroll 4
  for (int rank = 0; rank < choice.used; ++rank) {
    if (const int row = arguments.places[token * choice.used + rank]; row >= 0) {
      sum.add(load(arguments.results, row), choice.weight(token, rank));
    }
  }
  sum.store(arguments.output + std::size_t{blockIdx.x} * arguments.width, column, arguments.width);
}

}  // namespace

void sort_by_expert(Stream& stream, const ExpertChoice& choice, int tokens, int experts,
                    int block_tokens, const ExpertOrder& order, const int* slots) {
  stream.launch(sort_kernel, {dim3(1), max_experts},
                {choice, tokens * choice.used, experts, block_tokens, order, slots});
}

void combine_experts(Stream& stream, const ExpertChoice& choice, int tokens, const int* places,
                     const float* results, const Product& down) {
  const dim3 grid(tokens, divide_up(down.output_width, combine_threads * 8));
  stream.launch(
      combine_kernel, {grid, combine_threads},
      {choice, places, results, down.output, down.output_width, down.epilogue == Epilogue::add});
}

}  // namespace kamerton::cuda
