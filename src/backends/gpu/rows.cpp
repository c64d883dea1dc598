// The ops of kernels/rows.cl: Norm, Unfold, BlockConv and KeepOutputs.

#include "backends/gpu/operation.h"

namespace kamerton::gpu {
namespace {

class Norm final : public Operation {
 public:
  Norm(Resources& resources, const NormOp& op)
      : op_(op),
        kernel_(resources.kernel({{"rows.cl"}}, "normalize_rows")),
        input_(resources.activation(op.input)),
        output_(resources.activation(op.output)),
        weight_(resources.upload(op.norm.weight)),
        bias_(resources.upload(op.bias)) {}

  void enqueue(Queue& queue, const DeviceBatch& /*batch*/, int rows) const override {
    queue.launch(kernel_, {op_.stretches, rows}, input_, output_, weight_, bias_, op_.length(),
                 op_.norm.epsilon, flag(op_.centered), flag(op_.accumulates), op_.kept);
  }

 private:
  const NormOp& op_;
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& output_;
  const Buffer& weight_;
  const Buffer& bias_;
};

class Unfold final : public Operation {
 public:
  Unfold(Resources& resources, const UnfoldOp& op)
      : op_(op),
        kernel_(resources.kernel({{"rows.cl"}}, "unfold_rows")),
        input_(resources.activation(op.input)),
        output_(resources.activation(op.output)),
        width_(resources.width(op.input)) {}

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    queue.launch(kernel_, {rows}, input_, output_, batch.buffer, rows, width_, op_.before,
                 op_.after);
  }

 private:
  const UnfoldOp& op_;
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& output_;
  int width_;
};

class BlockConv final : public Operation {
 public:
  BlockConv(Resources& resources, const BlockConvOp& op)
      : op_(op),
        kernel_(resources.kernel({{"rows.cl"}}, "convolve_blocks")),
        input_(resources.activation(op.input)),
        corrections_(resources.activation(op.corrections)),
        output_(resources.activation(op.output)),
        weights_(resources.upload(op.weights)),
        width_(resources.width(op.input)),
        correction_width_(resources.width(op.corrections)) {}

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    queue.launch(kernel_, {groups_for(width_), rows}, input_, corrections_, output_, weights_,
                 batch.buffer, width_, op_.taps, op_.group_width, correction_width_,
                 op_.first_correction, flag(op_.accumulates));
  }

 private:
  const BlockConvOp& op_;
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& corrections_;
  const Buffer& output_;
  const Buffer& weights_;
  int width_;
  int correction_width_;
};

/// All rows move at once. If one would land on another that is kept, they go by way of scratch.
class KeepOutputs final : public Operation {
 public:
  KeepOutputs(Resources& resources, const KeepOutputsOp& op)
      : keep_(resources.kernel({{"rows.cl"}}, "keep_outputs")),
        copy_(resources.kernel({{"rows.cl"}}, "pad_rows")),
        kept_(resources.scratch(Scratch::hidden, 0)) {
    for (const ActivationId id : op.activations) {
      activations_.emplace_back(&resources.activation(id), resources.width(id));
      resources.scratch(Scratch::hidden,
                        sizeof(float) * resources.width(id) * resources.limits().outputs);
    }
  }

  void enqueue(Queue& queue, const DeviceBatch& batch, int /*rows*/) const override {
    const auto outputs = static_cast<int>(batch.host.outputs.size());
    int settled = 0;
    while (settled < outputs && batch.host.outputs[settled].row == settled) {
      ++settled;
    }
    if (settled == outputs) {
      return;
    }
    const bool collide = batch.host.outputs[settled].row < outputs;
    for (const auto& [buffer, width] : activations_) {
      const Grid grid{groups_for(width), outputs};
      queue.launch(keep_, grid, *buffer, collide ? kept_ : *buffer, batch.buffer, width);
      if (collide) {
        queue.launch(copy_, grid, kept_, *buffer, width, width);
      }
    }
  }

 private:
  Kernel keep_;
  Kernel copy_;
  const Buffer& kept_;
  std::vector<std::pair<const Buffer*, int>> activations_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const NormOp& op) {
  return std::make_unique<Norm>(shop.resources, op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const UnfoldOp& op) {
  return std::make_unique<Unfold>(shop.resources, op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const BlockConvOp& op) {
  return std::make_unique<BlockConv>(shop.resources, op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const KeepOutputsOp& op) {
  return std::make_unique<KeepOutputs>(shop.resources, op);
}

}  // namespace kamerton::gpu
