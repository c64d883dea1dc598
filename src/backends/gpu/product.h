#pragma once

#include <vector>

#include "backends/gpu/low_rank.h"
#include "backends/gpu/product_kernel.h"

namespace kamerton::gpu {

Curve curve_of(Nonlinearity nonlinearity);

/// How many tokens a work-group takes, when a matrix has this many. The sizes that a decode batch
/// gets all give a token the same bits.
int tile_size_for(int tokens, Phase phase, const Settings& settings);

/// A Linear op's products, in as few launches as their formats allow. Its tensors may be stacks of
/// experts or heads. Input rows are as long as Matrix::width, with zeros for its padding.
class Products {
 public:
  /// `most_tokens` bounds the tokens of one matrix, so kernels for more are never compiled.
  Products(Resources& resources, MatrixStore& matrices, const LinearOp& op, int most_tokens,
           bool on_outputs = false);

  /// For experts, whose input has more rows than one matrix takes.
  void reserve_inputs(int rows);
  /// Replaces the gate's nonlinearity.
  void clamp(const ClampedSwiglu& curve);
  /// Gives each matrix of the stack one head of every token. Heads lie this many floats apart.
  void apply_to_heads(int heads, int input_stride, int output_stride);

  void enqueue(Queue& queue, const Buffer& input, const Buffer& output, const Workload& work) const;
  /// For matrices that are no experts.
  void enqueue(Queue& queue, const Buffer& input, const Buffer& output, int tokens,
               Phase phase) const;
  /// The same, with the terms of the adapters that the batch uses.
  void enqueue(Queue& queue, const Buffer& input, const Buffer& output, int tokens,
               const DeviceBatch& batch) const;

 private:
  struct Launch {
    const Matrix* matrix;
    const Buffer* bias;
    Finish finish;
    int first_column;
    int rows;
    ProductKernels kernels;
  };

  [[nodiscard]] Workload workload(int tokens, Phase phase) const;
  [[nodiscard]] const ProductKernel& kernel_for(const Launch& launch, const Workload& work) const;
  /// With `token_biases_` in place of its own if it is `adapted`. Launches come in their order.
  void enqueue_launch(Queue& queue, const Launch& launch, const Buffer& input, const Buffer& output,
                      const Workload& work, bool adapted) const;

  Resources& resources_;
  int most_tokens_;
  const Buffer& norm_;
  ProductShape shape_{};
  std::vector<Launch> launches_;
  const Buffer* rounded_ = nullptr;
  LowRank terms_;
  const Buffer* token_biases_ = nullptr;  ///< A launch's biases plus the terms, for each token.
};

}  // namespace kamerton::gpu
