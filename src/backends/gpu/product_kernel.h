#pragma once

#include <algorithm>
#include <map>
#include <optional>

#include "backends/gpu/image_view.h"
#include "backends/gpu/kernels/shared.h"
#include "backends/gpu/matrix.h"
#include "base/arithmetic.h"

namespace kamerton::gpu {

/// Where a batch finds experts that lie in the host's memory. Each tile is in one of the two lists,
/// and empty in the other. A list is null if it cannot have any.
struct Visit {
  const Buffer* fetches = nullptr;
  const Buffer* kept_tiles = nullptr;
  const Buffer* landed_tiles = nullptr;
};

/// The tokens of a product. For experts they are pairs, which `tiles` and `order` sort by expert.
struct Workload {
  int tokens = 0;
  int tokens_per_input = 1;
  int tile_size = 0;   ///< From `tile_size_for`.
  int tile_count = 0;  ///< Of `tiles`.
  const Buffer* tiles = nullptr;
  const Buffer* order = nullptr;
  int routed_from = 0;  ///< As in ProductShape.
  int routed_to = 0;
  std::optional<Visit> visit;  ///< If there is one, its tiles replace those above.
};

struct ProductBuffers {
  const Buffer& bias;
  const Buffer& norm;
  const Buffer& input;
  const Buffer& rounded;  ///< Of `rounded_bytes`, if the kernel has a rounder.
  const Buffer& output;
};

constexpr std::size_t rounded_bytes(int rows, int width) {
  return sizeof(std::uint16_t) * rows * (width + rounded_gap);
}

/// A kernel with the arguments of kernels/product.cl.
struct ProductKernel {
  Kernel kernel;
  int group_rows = 0;
  int group_tokens = 0;
  bool reads_image = false;
  std::optional<Kernel> rounder;
  mutable std::optional<ImageView> rounded_image;  ///< If it reads the rounder's result that way.

  /// Must precede the launches of a kernel with a rounder. Other matrices can share its result.
  void round_input(Queue& queue, const ProductBuffers& buffers, const ProductShape& shape) const {
    const int rows = shape.tokens / shape.tokens_per_input * std::max(shape.heads, 1);
    // One side of a grid may hold only 65,535.
    const int together = std::max({shape.heads, shape.routed_to / shape.tokens_per_input, 1});
    queue.launch(rounder.value(), {rows / together, together}, buffers.input, buffers.norm,
                 buffers.rounded, shape.width, shape.padding, shape.input_gap, shape.epsilon);
  }

  void launch(Queue& queue, const Matrix::Piece& piece, const ProductBuffers& buffers,
              const Workload& work, const ProductShape& shape) const {
    const Buffer none;
    const int tiles =
        work.tiles != nullptr ? work.tile_count : divide_up(shape.tokens, group_tokens);
    const auto launch_with = [&](const auto&... image) {
      queue.launch(kernel, {divide_up(shape.rows, group_rows), tiles, std::max(shape.heads, 1)},
                   *piece.buffer, buffers.bias, buffers.norm,
                   rounder ? buffers.rounded : buffers.input, buffers.output,
                   work.tiles != nullptr ? *work.tiles : none,
                   work.order != nullptr ? *work.order : none, shape, image...);
    };
    if (reads_image) {
      launch_with(piece.image);
    } else if (rounded_image) {
      launch_with(rounded_image->of(buffers.rounded));
    } else {
      launch_with();
    }
  }
};

/// By tile size.
using ProductKernels = std::map<int, ProductKernel>;

}  // namespace kamerton::gpu
