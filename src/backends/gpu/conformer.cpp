// The ops of kernels/subsample.cl and kernels/conformer.cl.

#include "backends/gpu/operation.h"

namespace kamerton::gpu {
namespace {

/// Each part's weights and then its bias, one part after another.
std::vector<float> with_biases(const auto& parts) {
  std::vector<float> floats;
  for (const auto& [weights, bias] : parts) {
    floats.insert(floats.end(), weights.begin(), weights.end());
    floats.insert(floats.end(), bias.begin(), bias.end());
  }
  return floats;
}

class Subsample final : public Operation {
 public:
  Subsample(Resources& resources, const SubsampleOp& op)
      : op_(op),
        kernel_(resources.kernel({{"subsample.cl"}}, "subsample_rows")),
        input_(resources.activation(op.input)),
        output_(resources.activation(op.output)),
        filters_(resources.upload(with_biases(op.filters))),
        mixers_(resources.upload(with_biases(op.mixers))) {}

  void enqueue(Queue& queue, const DeviceBatch& /*batch*/, int rows) const override {
    queue.launch(kernel_, {op_.bins / SubsampleOp::factor, rows}, input_, output_, filters_,
                 mixers_, op_.bins, op_.channels());
  }

 private:
  const SubsampleOp& op_;
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& output_;
  const Buffer& filters_;
  const Buffer& mixers_;
};

class RelativeAttention final : public Operation {
 public:
  RelativeAttention(Resources& resources, const RelativeAttentionOp& op)
      : op_(op),
        kernel_(resources.kernel({{"conformer.cl"}}, "attend_by_distance")),
        input_(resources.activation(op.input)),
        behind_(resources.activation(op.behind)),
        ahead_(resources.activation(op.ahead)),
        output_(resources.activation(op.output)),
        content_bias_(resources.upload(op.content_bias)),
        distance_bias_(resources.upload(op.distance_bias)) {}

  void enqueue(Queue& queue, const DeviceBatch& batch, int /*rows*/) const override {
    for (const Segment& segment : batch.host.segments) {
      queue.launch(kernel_, {divide_up(segment.rows, int{relative_queries}), op_.heads}, input_,
                   behind_, ahead_, content_bias_, distance_bias_, output_, segment.first_row,
                   segment.rows, op_.width, op_.scale);
    }
  }

 private:
  const RelativeAttentionOp& op_;
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& behind_;
  const Buffer& ahead_;
  const Buffer& output_;
  const Buffer& content_bias_;
  const Buffer& distance_bias_;
};

class GluConv final : public Operation {
 public:
  GluConv(Resources& resources, const GluConvOp& op)
      : kernel_(resources.kernel({{"conformer.cl"}}, "convolve_glu")),
        input_(resources.activation(op.input)),
        output_(resources.activation(op.output)),
        weights_(resources.upload(op.weights)),
        bias_(resources.upload(op.bias)),
        channels_(resources.width(op.output)),
        taps_(op.taps) {}

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    queue.launch(kernel_, {groups_for(channels_), rows}, input_, output_, weights_, bias_,
                 batch.buffer, channels_, taps_);
  }

 private:
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& output_;
  const Buffer& weights_;
  const Buffer& bias_;
  int channels_;
  int taps_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const SubsampleOp& op) {
  return std::make_unique<Subsample>(shop.resources, op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const RelativeAttentionOp& op) {
  return std::make_unique<RelativeAttention>(shop.resources, op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const GluConvOp& op) {
  return std::make_unique<GluConv>(shop.resources, op);
}

}  // namespace kamerton::gpu
