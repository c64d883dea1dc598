#pragma once

#include "backends/cpu/kernels/elementwise.h"

/// A conformer's kernels. Nearly all their time is the product, whose lanes run along the rows of
/// its right matrix. A tile of sums stays in registers for the whole depth, so each vector that is
/// loaded serves several rows, and no sum crosses lanes.
namespace kamerton::cpu::KAMERTON_ISA {

/// The last row stands in for those past the end, and is stored once. `count` is the tile's width.
template <int Strips>
[[gnu::always_inline]] inline void multiply_plain_tile(const PlainProductTask& task, int first_row,
                                                       int first_column, int count) {
  std::array<const float*, float_tile_tokens> left;
  KAMERTON_UNROLL
  for (int token = 0; token < float_tile_tokens; ++token) {
    const int row = first_row + token < task.rows ? first_row + token : task.rows - 1;
    left[token] = task.left.first + row * task.left.stride;
  }
  Tile<Floats, Strips, float_tile_tokens> sums;
  for_each_in(sums, [&](int /*token*/, int strip, Floats& sum) {
    sum = task.bias == nullptr
              ? Floats{}
              : load_some(task.bias + first_column + strip * lanes, count - strip * lanes);
  });
  for (int i = 0; i < task.depth; ++i) {
    const float* right = task.right.first + i * task.right.stride + first_column;
    for_each_in(sums, [&](int token, int strip, Floats& sum) {
      sum += load_some(right + strip * lanes, count - strip * lanes) * left[token][i];
    });
  }
  for_each_in(sums, [&](int token, int strip, Floats sum) {
    if (const int row = first_row + token; row < task.rows) {
      store_some(task.output + row * task.output_stride + first_column + strip * lanes,
                 count - strip * lanes, task.rectifies ? maximum(sum, Floats{}) : sum);
    }
  });
}

[[gnu::flatten]] inline void multiply_plain(const PlainProductTask& given) {
  constexpr int tile_columns = tile_strips * lanes;
  const PlainProductTask task = given;
  for (int column = 0; column < task.columns;) {
    const bool whole = column + tile_columns <= task.columns;
    for (int row = 0; row < task.rows; row += float_tile_tokens) {
      if (whole) {
        multiply_plain_tile<tile_strips>(task, row, column, tile_columns);
      } else {
        multiply_plain_tile<1>(task, row, column, task.columns - column);
      }
    }
    column += whole ? tile_columns : lanes;
  }
}

inline void filter_channels(const ChannelFilterTask& given) {
  const ChannelFilterTask task = given;
  for (int i = 0; i < task.channels; i += lanes) {
    const int left = task.channels - i;
    Floats sum = load_some(task.bias + i, left);
    for (int tap = 0; tap < task.taps; ++tap) {
      if (task.inputs[tap] != nullptr) {
        sum += load_some(task.inputs[tap] + i, left) *
               load_some(task.weights + tap * task.channels + i, left);
      }
    }
    store_some(task.output + i, left, sum);
  }
}

[[gnu::flatten]] inline void soften_sums(float* scores, const float* addends, int count) {
  const auto sum = [&](int i, int left) {
    return load_some(scores + i, left, minus_infinity) + load_some(addends + i, left);
  };
  auto highs = broadcast<Floats>(minus_infinity);
  for (int i = 0; i < count; i += lanes) {
    highs = maximum(highs, sum(i, count - i));
  }
  const float highest = maximum_of(highs);
  const float total = sum_over(count, [&](int i, int left) {
    const Floats weights = exp_nonpositive(sum(i, left) - highest);
    store_some(scores + i, left, weights);
    return weights;
  });
  scale_row(scores, 1 / total, count, scores, false);
}

}  // namespace kamerton::cpu::KAMERTON_ISA
