#pragma once

#include <algorithm>
#include <map>

#include "backends/gpu/kernels/shared.h"
#include "backends/gpu/matrix.h"
#include "base/arithmetic.h"

namespace kamerton::gpu {

/// The tokens of a product. For experts they are pairs, which `tiles` and `order` sort by expert.
struct Workload {
  int tokens = 0;
  int tokens_per_input = 1;
  int tile_size = 0;  ///< From `tile_size_for`.
  int tile_count = 0;
  const Buffer* tiles = nullptr;
  const Buffer* order = nullptr;
};

struct ProductBuffers {
  const Buffer& bias;
  const Buffer& norm;
  const Buffer& input;
  const Buffer& output;
};

/// A kernel with the arguments of kernels/product.cl.
struct ProductKernel {
  Kernel kernel;
  int group_rows = 0;
  bool reads_image = false;

  void launch(Queue& queue, const Matrix::Piece& piece, const ProductBuffers& buffers,
              const Workload& work, const ProductShape& shape) const {
    const Buffer none;
    const auto launch_with = [&](const auto&... image) {
      queue.launch(kernel,
                   {divide_up(shape.rows, group_rows), work.tile_count, std::max(shape.heads, 1)},
                   *piece.buffer, buffers.bias, buffers.norm, buffers.input, buffers.output,
                   work.tiles != nullptr ? *work.tiles : none,
                   work.order != nullptr ? *work.order : none, shape, image...);
    };
    if (reads_image) {
      launch_with(piece.image);
    } else {
      launch_with();
    }
  }
};

/// By tile size.
using ProductKernels = std::map<int, ProductKernel>;

}  // namespace kamerton::gpu
