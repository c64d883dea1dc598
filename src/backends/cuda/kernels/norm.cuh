#pragma once

#include "backends/cuda/kernels/mixers.cuh"
#include "backends/cuda/kernels/piece.cuh"

namespace kamerton::cuda {

inline constexpr int held_norm_pieces = 2;

/// Up to `max_fused_norm_width`, a block of this many warps gets the bits of the Norm kernel.
inline constexpr int usual_norm_warps = 8;
static_assert(max_fused_norm_width == usual_norm_warps * warp_size * 8 * held_norm_pieces);

/// A block's work on a row of a Norm op, or on a stretch of one. A thread holds its first pieces,
/// so a row that is not too long takes one round of loads, and its weights are there before it is.
template <int Warps = usual_norm_warps>
class Normalizer {
 public:
  /// `stretch` counts through all rows. It reads no activation yet.
  __device__ Normalizer(const NormLayer& layer, std::size_t stretch)
      : layer_(layer),
        first_(stretch * layer.width),
        skipped_(static_cast<uint32_t>(stretch) % layer.stretches * layer.width) {
#pragma unroll
    for (int i = 0; i < held_norm_pieces; ++i) {
      held_[i].weights = load_weights(own_column(i));
    }
  }

  __device__ void load_input() {
#pragma unroll
    for (int i = 0; i < held_norm_pieces; ++i) {
      held_[i] = load(own_column(i), held_[i].weights);
    }
  }

  /// In its place, for a layer that does not accumulate, if the thread has its first pieces.
  __device__ void take_input(const Piece (&pieces)[held_norm_pieces]) {
#pragma unroll
    for (int i = 0; i < held_norm_pieces; ++i) {
      held_[i] = {held_[i].weights, pieces[i], {}};
    }
  }

  /// The whole block must call it.
  __device__ void store_output(float (&sums)[Warps]) const {
    const int width = layer_.width;
    float mean = 0;
    if (layer_.centered) {
      for_each_piece([&](int, const Operands& own) { mean += own.values.sum(); });
      mean = sum_over_block(mean, sums) / static_cast<float>(width);
    }
    const auto deviations = [&](int column, Piece piece) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        piece.values[i] -= column + i < width ? mean : 0;
      }
      return piece;
    };
    float squares = 0;
    for_each_piece([&](int column, const Operands& own) {
      squares += deviations(column, own.values).sum_of_squares();
    });
    const float factor =
        rsqrtf(sum_over_block(squares, sums) / static_cast<float>(width) + layer_.epsilon);

    for_each_piece([&](int column, const Operands& own) {
      Piece piece = deviations(column, own.values);
      piece.multiply(own.weights);
      piece.finish(factor, layer_.bias != nullptr ? layer_.bias + skipped_ : nullptr, column,
                   width);
      piece.add(own.earlier, layer_.kept);
      piece.store(layer_.output + first_, column, width);
    });
  }

 private:
  struct Operands {
    Piece weights;
    Piece values;
    Piece earlier;
  };

  __device__ static int own_column(int index) {
    return (index * Warps * warp_size + threadIdx.x) * 8;
  }

  __device__ Piece load_weights(int column) const {
    return Piece::load(layer_.weight + skipped_, column, layer_.width);
  }

  __device__ Operands load(int column, const Piece& weights) const {
    return {
        weights, Piece::load(layer_.input + first_, column, layer_.width),
        layer_.accumulates ? Piece::load(layer_.output + first_, column, layer_.width) : Piece{}};
  }

  template <typename Function>
  __device__ void for_each_piece(const Function& function) const {
#pragma unroll
    for (int i = 0; i < held_norm_pieces; ++i) {
      function(own_column(i), held_[i]);
    }
#pragma unroll 1
    for (int i = held_norm_pieces; own_column(i) < layer_.width; ++i) {
      function(own_column(i), load(own_column(i), load_weights(own_column(i))));
    }
  }

  const NormLayer& layer_;
  std::size_t first_;  ///< In the input and the output.
  int skipped_;        ///< In the weights and the bias.
  Operands held_[held_norm_pieces];
};

}  // namespace kamerton::cuda
