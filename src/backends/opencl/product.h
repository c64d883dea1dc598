#pragma once

#include <map>
#include <vector>

#include "backends/opencl/product_kernel.h"

namespace kamerton::opencl {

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
    std::map<int, ProductKernel> kernels;  ///< By tile size.
  };

  const Settings& settings_;
  const Buffer& norm_;
  ProductShape shape_{};
  std::vector<Launch> launches_;
};

}  // namespace kamerton::opencl
