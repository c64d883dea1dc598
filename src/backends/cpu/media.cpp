#include "backends/cpu/media.h"

#include <algorithm>

#include "base/error.h"

namespace kamerton::cpu {
namespace {

class SpliceOperation final : public Operation {
 public:
  SpliceOperation(const SpliceOp& op, const Settings& settings)
      : op_(op), kernels_(settings.kernels) {}

  void run(const Context& context) override {
    const Rows source = context.activations[op_.source.activation];
    const Rows output = context.activations[op_.output];
    for (int taken = 0; const MediaRun& run : context.batch.media) {
      with_threads_for(context, output.width).for_each(run.rows, [&](int index, std::byte*) {
        kernels_.scale(source[taken + index] + op_.source.first, 1, output.width,
                       output[run.first_row + index], op_.accumulates);
      });
      taken += run.rows;
    }
  }

 private:
  const SpliceOp& op_;
  const Kernels& kernels_;
};

class GatherOperation final : public Operation {
 public:
  GatherOperation(const GatherOp& op, const Settings& settings, PackedWeights& weights)
      : op_(op), kernels_(settings.kernels), table_(weights.add_plain(op.table)) {}

  void run(const Context& context) override {
    const Rows taps = context.activations[op_.taps];
    const Rows output = context.activations[op_.output];
    const int count = taps.width / 2;
    const auto last = static_cast<float>(op_.table.rows() - 1);
    with_threads_for(context, output.width).for_each(context.rows, [&](int row, std::byte*) {
      for (int tap = 0; tap < count; ++tap) {
        // In this order, NaN too becomes an entry of the table.
        const auto index = static_cast<std::size_t>(std::min(std::max(0.0F, taps[row][tap]), last));
        kernels_.scale(reinterpret_cast<const float*>(table_.row(index).data()),
                       taps[row][count + tap], output.width, output[row], /*adds=*/true);
      }
    });
  }

 private:
  const GatherOp& op_;
  const Kernels& kernels_;
  const PlainMatrix& table_;
};

class FoldOperation final : public Operation {
 public:
  FoldOperation(const FoldOp& op, const Settings& settings) : op_(op), kernels_(settings.kernels) {}

  void run(const Context& context) override {
    const Rows input = context.activations[op_.input];
    const Rows output = context.activations[op_.output];
    const auto outputs = static_cast<int>(context.batch.outputs.size());
    KAMERTON_ASSERT(context.rows == outputs * op_.rows);
    with_threads_for(context, input.width).for_each(outputs, [&](int row, std::byte*) {
      if (!op_.averages) {
        std::copy_n(input[row * op_.rows], output.width, output[row]);
        return;
      }
      for (int member = 0; member < op_.rows; ++member) {
        kernels_.scale(input[row * op_.rows + member], 1 / static_cast<float>(op_.rows),
                       output.width, output[row], /*adds=*/member > 0);
      }
    });
  }

 private:
  const FoldOp& op_;
  const Kernels& kernels_;
};

class PointwiseOperation final : public Operation {
 public:
  PointwiseOperation(const PointwiseOp& op, const Settings& settings)
      : op_(op), kernels_(settings.kernels.rows) {}

  void run(const Context& context) override {
    const Rows input = context.activations[op_.input.activation];
    const Rows output = context.activations[op_.output.activation];
    with_threads_for(context, op_.width).for_each(context.rows, [&](int row, std::byte*) {
      kernels_.map_row({.input = input[row] + op_.input.first,
                        .width = op_.output_width(),
                        .scales = floats_from(op_.scales),
                        .bias = floats_from(op_.bias),
                        .low = floats_from(op_.low),
                        .high = floats_from(op_.high),
                        .gate = op_.gate ? &*op_.gate : nullptr,
                        .output = output[row] + op_.output.first});
    });
  }

 private:
  const PointwiseOp& op_;
  const RowKernels& kernels_;
};

}  // namespace

std::unique_ptr<Operation> make_splice(const SpliceOp& op, const Settings& settings) {
  return std::make_unique<SpliceOperation>(op, settings);
}

std::unique_ptr<Operation> make_gather(const GatherOp& op, const Settings& settings,
                                       PackedWeights& weights) {
  return std::make_unique<GatherOperation>(op, settings, weights);
}

std::unique_ptr<Operation> make_fold(const FoldOp& op, const Settings& settings) {
  return std::make_unique<FoldOperation>(op, settings);
}

std::unique_ptr<Operation> make_pointwise(const PointwiseOp& op, const Settings& settings) {
  return std::make_unique<PointwiseOperation>(op, settings);
}

}  // namespace kamerton::cpu
