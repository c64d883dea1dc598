#include "backends/cpu/mixers.h"

#include <algorithm>
#include <cmath>

namespace kamerton::cpu {
namespace {

/// A step with less than this many floats is done sooner than other threads could be told of it.
constexpr int least_shared_floats = 8192;

Context with_threads_for(Context context, int width) {
  context.threads = context.rows < divide_up(least_shared_floats, width) ? 1 : context.threads;
  return context;
}

/// A ChannelConv with its weights as [tap][channel], and the place of its state.
class Convolution {
 public:
  Convolution(const ChannelConv& conv, OpStates states)
      : taps_(conv.taps),
        channels_(conv.channels()),
        weights_(conv.weights.size()),
        states_(states) {
    for (std::size_t index = 0; index < weights_.size(); ++index) {
      weights_[index % taps_ * channels_ + index / taps_] = conv.weights[index];
    }
  }

  [[nodiscard]] int channels() const { return channels_; }
  /// What follows its history in the op's state.
  [[nodiscard]] float* rest_of(StateId state) const {
    return states_[state] + static_cast<std::size_t>(channels_) * (taps_ - 1);
  }

  /// Some channels of a segment, whose history is cleared if the sequence starts here.
  [[nodiscard]] ConvTask begin(const Segment& segment, Rows input, int first, int count) const {
    const Rows history{states_[segment.state] + first, channels_};
    for (int age = 0; age < taps_ - 1 && segment.position == 0; ++age) {
      std::fill_n(history[age], count, 0.0F);
    }
    return {.input = input[segment.first_row] + first,
            .input_stride = static_cast<std::size_t>(input.width),
            .tokens = segment.rows,
            .count = count,
            .taps = taps_,
            .channels = static_cast<std::size_t>(channels_),
            .weights = &weights_[first],
            .history = history.first};
  }

 private:
  int taps_;
  int channels_;
  std::vector<float> weights_;
  OpStates states_;
};

class ShortConvOperation final : public Operation {
 public:
  ShortConvOperation(const ShortConvOp& op, const Settings& settings, OpStates states)
      : op_(op), kernels_(settings.kernels.mixers), conv_(op.conv, states) {}

  void run(const Context& context) override {
    const auto convolve = op_.centered ? kernels_.convolve_centered : kernels_.convolve_gated;
    const int channels = conv_.channels();
    const int runs = divide_up(channels, task_channels);
    const int tasks = runs * static_cast<int>(context.batch.segments.size());
    with_threads_for(context, channels).for_each(tasks, [&](int task, std::byte* /*scratch*/) {
      const Segment& segment = context.batch.segments[task / runs];
      const int first = task % runs * task_channels;
      convolve(conv_.begin(segment, context.activations[op_.input], first,
                           std::min(task_channels, channels - first)),
               context.activations[op_.output][segment.first_row] + first);
    });
  }

 private:
  static constexpr int task_channels = 128;

  const ShortConvOp& op_;
  const MixerKernels& kernels_;
  Convolution conv_;
};

/// Runs in two rounds of one head of one segment a task: queries, keys and values are convolved in
/// place, and then each value head advances its matrix.
class DeltaNetOperation final : public Operation {
 public:
  DeltaNetOperation(const DeltaNetOp& op, const Settings& settings, OpStates states)
      : op_(op),
        kernels_(settings.kernels.mixers),
        conv_(op.conv, states),
        matrix_floats_(static_cast<std::size_t>(op.key_width) * op.value_width) {}

  void run(const Context& context) override {
    // A long segment's heads are spread among the threads' shares, not all in one.
    const auto for_each_head = [&](int heads, const auto& function) {
      const auto segments = static_cast<int>(context.batch.segments.size());
      context.for_each(heads * segments, [&](int task, std::byte* /*scratch*/) {
        function(context.batch.segments[task % segments], task / segments);
      });
    };
    const Rows input = context.activations[op_.input];
    const Rows output = context.activations[op_.output];
    for_each_head(2 * op_.key_heads + op_.value_heads,
                  [&](const Segment& segment, int head) { convolve(segment, head, input); });
    for_each_head(op_.value_heads, [&](const Segment& segment, int head) {
      advance(segment, context.batch.phase, head, input, output);
    });
  }

 private:
  /// Heads are numbered through the queries, the keys and the values.
  [[nodiscard]] int first_channel(int head) const {
    const int before_values = std::min(head, 2 * op_.key_heads);
    return before_values * op_.key_width + (head - before_values) * op_.value_width;
  }

  void convolve(const Segment& segment, int head, Rows input) const {
    const int first = first_channel(head);
    const float length = head < op_.key_heads ? 1 / std::sqrt(static_cast<float>(op_.key_width))
                         : head < 2 * op_.key_heads ? 1.0F
                                                    : 0.0F;
    kernels_.convolve_head(conv_.begin(segment, input, first, first_channel(head + 1) - first),
                           length, op_.l2_epsilon);
  }

  void advance(const Segment& segment, Phase phase, int head, Rows input, Rows output) const {
    float* matrix = conv_.rest_of(segment.state) + head * matrix_floats_;
    if (segment.position == 0) {
      std::fill_n(matrix, matrix_floats_, 0.0F);
    }
    const float* row = input[segment.first_row];
    const int key_head = op_.key_head_of(head);
    const int column = head * op_.value_width;
    const float* alphas = row + conv_.channels() + output.width;
    kernels_.apply_delta_rule({.queries = row + first_channel(key_head),
                               .keys = row + first_channel(op_.key_heads + key_head),
                               .values = row + first_channel(2 * op_.key_heads + head),
                               .gates = row + conv_.channels() + column,
                               .alphas = alphas + head,
                               .betas = alphas + op_.value_heads + head,
                               .input_stride = static_cast<std::size_t>(input.width),
                               .tokens = segment.rows,
                               .in_chunks = phase == Phase::prompt,
                               .key_width = op_.key_width,
                               .value_width = op_.value_width,
                               .decay_rate = op_.decay_rate[head],
                               .time_bias = op_.time_bias[head],
                               .norm_weight = op_.output_norm.weight.data(),
                               .norm_epsilon = op_.output_norm.epsilon,
                               .matrix = matrix,
                               .output = output[segment.first_row] + column,
                               .output_stride = static_cast<std::size_t>(output.width)});
  }

  const DeltaNetOp& op_;
  const MixerKernels& kernels_;
  Convolution conv_;
  std::size_t matrix_floats_;
};

class CarryOperation final : public Operation {
 public:
  CarryOperation(const CarryOp& op, OpStates states) : op_(op), states_(states) {}

  void run(const Context& context) override {
    const Rows output = context.activations[op_.output];
    for (const Segment& segment : context.batch.segments) {
      const int first = segment.first_row;
      const int last = first + segment.rows - 1;
      std::fill(output[first], output[op_.input ? first + 1 : last + 1], 0.0F);
      std::copy_n(states_[segment.state], segment.position > 0 ? op_.width : 0, output[first]);
      if (op_.input) {
        const Rows input = context.activations[*op_.input];
        std::copy(input[first], input[last], output[first + 1]);
        std::copy_n(input[last], op_.width, states_[segment.state]);
      }
    }
  }

 private:
  const CarryOp& op_;
  OpStates states_;
};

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
      : op_(op), kernels_(settings.kernels.mixers) {}

  void run(const Context& context) override {
    const Rows input = context.activations[op_.input];
    with_threads_for(context, input.width).for_each(context.rows, [&](int row, std::byte*) {
      for (int first = 0; first < input.width; first += op_.length()) {
        kernels_.normalize_row({.input = input[row] + first,
                                .width = op_.length(),
                                .weight = op_.norm.weight.data(),
                                .bias = op_.bias.empty() ? nullptr : op_.bias.data(),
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
  const MixerKernels& kernels_;
};

}  // namespace

std::unique_ptr<Operation> make_short_conv(const ShortConvOp& op, const Settings& settings,
                                           OpStates states) {
  return std::make_unique<ShortConvOperation>(op, settings, states);
}

std::unique_ptr<Operation> make_delta_net(const DeltaNetOp& op, const Settings& settings,
                                          OpStates states) {
  return std::make_unique<DeltaNetOperation>(op, settings, states);
}

std::unique_ptr<Operation> make_carry(const CarryOp& op, OpStates states) {
  return std::make_unique<CarryOperation>(op, states);
}

std::unique_ptr<Operation> make_block_conv(const BlockConvOp& op) {
  return std::make_unique<BlockConvOperation>(op);
}

std::unique_ptr<Operation> make_unfold(const UnfoldOp& op) {
  return std::make_unique<UnfoldOperation>(op);
}

std::unique_ptr<Operation> make_norm(const NormOp& op, const Settings& settings) {
  return std::make_unique<NormOperation>(op, settings);
}

}  // namespace kamerton::cpu
