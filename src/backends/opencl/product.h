#pragma once

#include <map>
#include <vector>

#include "backends/opencl/kernels/shared.h"
#include "backends/opencl/matrix.h"

namespace kamerton::opencl {

/// The tokens of a product. For experts they are pairs, which `tiles` and `order` sort by expert.
struct Workload {
  int tokens = 0;
  int tokens_per_input = 1;
  int tile_size = 0;  ///< From `tile_size_for`.
  int tile_count = 0;
  const Buffer* tiles = nullptr;
  const Buffer* order = nullptr;
};

/// How many tokens a work-group takes, when a matrix has this many.
int tile_size_for(int tokens, const Settings& settings);

/// A Linear op's products, in as few launches as their formats allow. Its tensors may be stacks of
/// experts.
class Products {
 public:
  /// `most_tokens` bounds the tokens of one matrix, so kernels for more are never compiled.
  Products(Resources& resources, MatrixStore& matrices, const LinearOp& op, int most_tokens);

  void enqueue(Queue& queue, const Buffer& input, const Buffer& output, const Workload& work) const;
  /// For matrices that are no stacks.
  void enqueue(Queue& queue, const Buffer& input, const Buffer& output, int tokens) const;

 private:
  struct Launch {
    const Matrix* matrix;
    const Buffer* bias;
    Finish finish;
    int first_column;
    std::map<int, Kernel> kernels;  ///< By tile size.
  };

  const Settings& settings_;
  const Buffer& norm_;
  ProductShape shape_{};
  std::vector<Launch> launches_;
};

}  // namespace kamerton::opencl
