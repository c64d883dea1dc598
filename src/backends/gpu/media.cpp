// The ops of kernels/media.cl: Splice, Gather, Fold and Pointwise.

#include "backends/gpu/operation.h"
#include "backends/gpu/product.h"
#include "base/error.h"

namespace kamerton::gpu {
namespace {

class Splice final : public Operation {
 public:
  Splice(Resources& resources, const SpliceOp& op)
      : kernel_(resources.kernel({{"media.cl"}}, "splice_rows")),
        source_(resources.activation(op.source.activation)),
        output_(resources.activation(op.output)),
        strip_(strip_of(resources, op.source)),
        width_(resources.width(op.output)),
        accumulates_(op.accumulates) {}

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    if (!batch.host.media.empty()) {
      queue.launch(kernel_, {groups_for(width_), rows}, source_, output_, batch.buffer, strip_,
                   width_, flag(accumulates_));
    }
  }

 private:
  Kernel kernel_;
  const Buffer& source_;
  const Buffer& output_;
  Strip strip_;
  int width_;
  bool accumulates_;
};

class Gather final : public Operation {
 public:
  Gather(Resources& resources, const GatherOp& op)
      : kernel_(resources.kernel({{"media.cl"}}, "gather_rows")),
        taps_(resources.activation(op.taps)),
        table_(resources.upload(op.table.bytes)),
        output_(resources.activation(op.output)),
        width_(resources.width(op.output)),
        count_(resources.width(op.taps) / 2),
        entries_(static_cast<int>(op.table.rows())) {}

  void enqueue(Queue& queue, const DeviceBatch& /*batch*/, int rows) const override {
    queue.launch(kernel_, {groups_for(width_), rows}, taps_, table_, output_, width_, count_,
                 entries_);
  }

 private:
  Kernel kernel_;
  const Buffer& taps_;
  const Buffer& table_;
  const Buffer& output_;
  int width_;
  int count_;  ///< Of a row's taps.
  int entries_;
};

class Fold final : public Operation {
 public:
  Fold(Resources& resources, const FoldOp& op)
      : op_(op),
        kernel_(resources.kernel({{"media.cl"}}, "fold_rows")),
        input_(resources.activation(op.input)),
        output_(resources.activation(op.output)),
        width_(resources.width(op.output)) {}

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    KAMERTON_ASSERT(rows == std::ssize(batch.host.outputs) * op_.rows);
    queue.launch(kernel_, {groups_for(width_), rows / op_.rows}, input_, output_, width_,
                 op_.averages ? op_.rows : 1);
  }

 private:
  const FoldOp& op_;
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& output_;
  int width_;
};

class Pointwise final : public Operation {
 public:
  Pointwise(Resources& resources, const PointwiseOp& op)
      : shape_{.width = op.output_width(),
               .gated = flag(op.gate.has_value()),
               .curve = curve_of(op.gate.value_or(Nonlinearity::silu)),
               .input = strip_of(resources, op.input),
               .output = strip_of(resources, op.output)},
        kernel_(resources.kernel({{"media.cl"}}, "map_rows")),
        input_(resources.activation(op.input.activation)),
        output_(resources.activation(op.output.activation)),
        scales_(resources.upload(op.scales)),
        bias_(resources.upload(op.bias)),
        low_(resources.upload(op.low)),
        high_(resources.upload(op.high)) {}

  void enqueue(Queue& queue, const DeviceBatch& /*batch*/, int rows) const override {
    queue.launch(kernel_, {groups_for(shape_.width), rows}, input_, output_, shape_, scales_, bias_,
                 low_, high_);
  }

 private:
  PointwiseShape shape_;
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& output_;
  const Buffer& scales_;
  const Buffer& bias_;
  const Buffer& low_;
  const Buffer& high_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const SpliceOp& op) {
  return std::make_unique<Splice>(shop.resources, op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const GatherOp& op) {
  return std::make_unique<Gather>(shop.resources, op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const FoldOp& op) {
  return std::make_unique<Fold>(shop.resources, op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const PointwiseOp& op) {
  return std::make_unique<Pointwise>(shop.resources, op);
}

}  // namespace kamerton::gpu
