#pragma once

#include <vector>

#include "backends/opencl/product_kernel.h"

namespace kamerton::opencl {

/// How many tokens a work-group takes, when a matrix has this many. The sizes that a decode batch
/// gets all give a token the same bits.
int tile_size_for(int tokens, Phase phase, const Settings& settings);

/// A Linear op's products, in as few launches as their formats allow. Its tensors may be stacks of
/// experts.
class Products {
 public:
  /// `most_tokens` bounds the tokens of one matrix, so kernels for more are never compiled.
  Products(Resources& resources, MatrixStore& matrices, const LinearOp& op, int most_tokens);

  void enqueue(Queue& queue, const Buffer& input, const Buffer& output, const Workload& work) const;
  /// For matrices that are no stacks.
  void enqueue(Queue& queue, const Buffer& input, const Buffer& output, int tokens,
               Phase phase) const;

 private:
  struct Launch {
    const Matrix* matrix;
    const Buffer* bias;
    Finish finish;
    int first_column;
    ProductKernels kernels;
  };

  const Settings& settings_;
  const Buffer& norm_;
  ProductShape shape_{};
  std::vector<Launch> launches_;
};

}  // namespace kamerton::opencl
