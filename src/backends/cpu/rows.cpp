#include "backends/cpu/rows.h"

#include <algorithm>
#include <cmath>

#include "base/overloaded.h"

namespace kamerton::cpu {
namespace {

class BlockConvOperation final : public Operation {
 public:
  explicit BlockConvOperation(const BlockConvOp& op) : op_(op) {}

  void run(const Context& context) override {
    const Rows input = context.activations[op_.input];
    const Rows output = context.activations[op_.output];
    const int groups = input.width / op_.group_width;
    for (const Segment& segment : context.batch.segments) {
      with_threads_for(context, input.width).for_each(segment.rows, [&](int index, std::byte*) {
        const int row = segment.first_row + index;
        const float* corrections = context.activations[op_.corrections][row] + op_.first_correction;
        std::fill_n(output[row], op_.accumulates ? 0 : output.width, 0.0F);
        for (int tap = 0; tap < op_.taps && tap <= index; ++tap) {
          add_tap(&op_.weights[tap * input.width], corrections + tap * groups, groups,
                  input[row - tap], output[row]);
        }
      });
    }
  }

 private:
  void add_tap(const float* weights, const float* corrections, int groups, const float* input,
               float* __restrict output) const {
    const int width = op_.group_width;
    for (int group = 0; group < groups; ++group) {
      for (int channel = group * width; channel < (group + 1) * width; ++channel) {
        output[channel] += (weights[channel] + corrections[group]) * input[channel];
      }
    }
  }

  const BlockConvOp& op_;
};

class UnfoldOperation final : public Operation {
 public:
  explicit UnfoldOperation(const UnfoldOp& op) : op_(op) {}

  void run(const Context& context) override {
    const Rows input = context.activations[op_.input];
    const Rows output = context.activations[op_.output];
    for (const Segment& segment : context.batch.segments) {
      with_threads_for(context, output.width).for_each(segment.rows, [&](int index, std::byte*) {
        const int row = segment.first_row + index;
        const int leading = index == 0 ? op_.before : 0;
        const int trailing = index + 1 == segment.rows ? op_.after : 0;
        float* next = std::fill_n(output[row], leading, 0.0F);
        next = std::copy_n(input[row] + (leading - op_.before), output.width - leading - trailing,
                           next);
        std::fill_n(next, trailing, 0.0F);
      });
    }
  }

 private:
  const UnfoldOp& op_;
};

class NormOperation final : public Operation {
 public:
  NormOperation(const NormOp& op, const Settings& settings)
      : op_(op), kernels_(settings.kernels.rows) {}

  void run(const Context& context) override {
    const Rows input = context.activations[op_.input];
    with_threads_for(context, input.width).for_each(context.rows, [&](int row, std::byte*) {
      for (int first = 0; first < input.width; first += op_.length()) {
        kernels_.normalize_row({.input = input[row] + first,
                                .width = op_.length(),
                                .weight = &op_.norm.weight[first],
                                .bias = floats_from(op_.bias, first),
                                .epsilon = op_.norm.epsilon,
                                .centered = op_.centered,
                                .accumulates = op_.accumulates,
                                .kept = op_.kept,
                                .output = context.activations[op_.output][row] + first});
      }
    });
  }

 private:
  const NormOp& op_;
  const RowKernels& kernels_;
};

class HadamardOperation final : public Operation {
 public:
  HadamardOperation(const HadamardOp& op, const Settings& settings)
      : op_(op),
        kernels_(settings.kernels),
        normalized_(per_thread().add<float>(op.norm ? op.norm->weight.size() : 0)) {}

  void run(const Context& context) override {
    const Rows input = context.activations[op_.input];
    with_threads_for(context, input.width).for_each(context.rows, [&](int row, std::byte* scratch) {
      const float* values = normalized(kernels_, op_.norm, input[row], normalized_.in(scratch));
      float* output = context.activations[op_.output][row];
      std::ranges::transform(op_.sources, output, [&](int column) { return values[column]; });
      kernels_.rows.transform_row({.input = op_.sources.empty() ? values : output,
                                   .width = input.width,
                                   .block = op_.block,
                                   .before = floats_from(op_.before),
                                   .after = floats_from(op_.after),
                                   .output = output});
    });
  }

 private:
  const HadamardOp& op_;
  const Kernels& kernels_;
  ScratchArray<float> normalized_;
};

class MixOperation final : public Operation {
 public:
  MixOperation(const MixOp& op, const Settings& settings)
      : op_(op), kernels_(settings.kernels.rows) {}

  void run(const Context& context) override {
    const Rows input = context.activations[op_.input];
    const Rows output = context.activations[op_.output];
    with_threads_for(context, input.width).for_each(context.rows, [&](int row, std::byte*) {
      kernels_.mix_row(input[row], context.activations[op_.gates][row], op_.streams, output.width,
                       output[row]);
    });
  }

 private:
  const MixOp& op_;
  const RowKernels& kernels_;
};

/// A task is one stream of one row.
class SpreadOperation final : public Operation {
 public:
  SpreadOperation(const SpreadOp& op, const Settings& settings)
      : op_(op), kernels_(settings.kernels) {}

  void run(const Context& context) override {
    const Rows input = context.activations[op_.input];
    const Rows output = context.activations[op_.output];
    const int tasks = context.rows * op_.streams;
    with_threads_for(context, output.width).for_each(tasks, [&](int task, std::byte* /*scratch*/) {
      const int row = task / op_.streams;
      const int stream = task % op_.streams;
      kernels_.scale(input[row], share_of(context, row, stream), input.width,
                     Rows{output[row], input.width}[stream], op_.accumulates);
    });
  }

 private:
  [[nodiscard]] float share_of(const Context& context, int row, int stream) const {
    const int width = context.activations[op_.input].width;
    const auto learned = [&](const LearnedShares& shares) {
      const Rows source = context.activations[shares.source];
      const float* weights = &shares.weights[static_cast<std::size_t>(stream) * source.width];
      return 2 / (1 + std::exp(-kernels_.rows.dot(weights, source[row], source.width)));
    };
    const auto matched = [&](MatchedShares shares) {
      const auto own = [&](ActivationId id) {
        return Rows{context.activations[id][row], width}[stream];
      };
      const float match = kernels_.rows.dot(own(shares.keys), own(shares.queries), width) /
                          std::sqrt(static_cast<float>(width));
      const float root = std::sqrt(std::max(std::abs(match), MatchedShares::least));
      return 1 / (1 + std::exp(match == 0 ? 0 : -std::copysign(root, match)));
    };
    return std::visit(Overloaded{[](EqualShares) { return 1.0F; }, learned, matched}, op_.shares);
  }

  const SpreadOp& op_;
  const Kernels& kernels_;
};

}  // namespace

std::unique_ptr<Operation> make_block_conv(const BlockConvOp& op) {
  return std::make_unique<BlockConvOperation>(op);
}

std::unique_ptr<Operation> make_unfold(const UnfoldOp& op) {
  return std::make_unique<UnfoldOperation>(op);
}

std::unique_ptr<Operation> make_norm(const NormOp& op, const Settings& settings) {
  return std::make_unique<NormOperation>(op, settings);
}

std::unique_ptr<Operation> make_hadamard(const HadamardOp& op, const Settings& settings) {
  return std::make_unique<HadamardOperation>(op, settings);
}

std::unique_ptr<Operation> make_mix(const MixOp& op, const Settings& settings) {
  return std::make_unique<MixOperation>(op, settings);
}

std::unique_ptr<Operation> make_spread(const SpreadOp& op, const Settings& settings) {
  return std::make_unique<SpreadOperation>(op, settings);
}

}  // namespace kamerton::cpu
