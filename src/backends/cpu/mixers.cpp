#include "backends/cpu/mixers.h"

#include <algorithm>
#include <cmath>

namespace kamerton::cpu {
namespace {

/// A ChannelConv with its weights as [tap][channel], and the place of its state.
class Convolution {
 public:
  Convolution(const ChannelConv& conv, OpStates states, int dilation = 1)
      : taps_(conv.taps),
        ages_((conv.taps - 1) * dilation),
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
    return states_[state] + static_cast<std::size_t>(channels_) * ages_;
  }

  /// Some channels of a segment, whose history is cleared if the sequence starts here.
  [[nodiscard]] ConvTask begin(const Segment& segment, Rows input, int first, int count) const {
    const Rows history{states_[segment.state] + first, channels_};
    for (int age = 0; age < ages_ && segment.position == 0; ++age) {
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

  /// Calls `function(task, segment, first channel)` in parallel, for some channels of a segment.
  void for_each_task(const Context& context, Rows input, const auto& function) const {
    constexpr int task_channels = 128;
    const int runs = divide_up(channels_, task_channels);
    const int tasks = runs * static_cast<int>(context.batch.segments.size());
    with_threads_for(context, channels_).for_each(tasks, [&](int task, std::byte* /*scratch*/) {
      const Segment& segment = context.batch.segments[task / runs];
      const int first = task % runs * task_channels;
      function(begin(segment, input, first, std::min(task_channels, channels_ - first)), segment,
               first);
    });
  }

 private:
  int taps_;
  int ages_;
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
    conv_.for_each_task(context, context.activations[op_.input],
                        [&](const ConvTask& task, const Segment& segment, int first) {
                          convolve(task,
                                   context.activations[op_.output][segment.first_row] + first);
                        });
  }

 private:
  const ShortConvOp& op_;
  const MixerKernels& kernels_;
  Convolution conv_;
};

class SiluConvOperation final : public Operation {
 public:
  SiluConvOperation(const SiluConvOp& op, const Settings& settings, OpStates states)
      : op_(op), kernels_(settings.kernels.mixers), conv_(op.conv, states, op.dilation) {}

  void run(const Context& context) override {
    Rows input = context.activations[op_.input.activation];
    input.first += op_.input.first;
    conv_.for_each_task(
        context, input, [&](const ConvTask& task, const Segment& segment, int first) {
          kernels_.convolve_silu(
              task, {.dilation = op_.dilation,
                     .bias = op_.bias.empty() ? nullptr : &op_.bias[first],
                     .accumulates = op_.accumulates,
                     .output = context.activations[op_.output][segment.first_row] + first});
        });
  }

 private:
  const SiluConvOp& op_;
  const MixerKernels& kernels_;
  Convolution conv_;
};

/// A task is one head of one segment, or several heads of a group if they are one wide.
class ScanOperation final : public Operation {
 public:
  ScanOperation(const ScanOp& op, const Settings& settings, OpStates states)
      : op_(op),
        kernels_(settings.kernels.mixers),
        states_(states),
        by_state_(!op.decays_by_head() || op.head_width == 1),
        task_heads_(op.head_width == 1 ? 64 : 1) {
    for (int channel = 0; channel < op.heads * op.head_width; ++channel) {
      const int head = channel / op.head_width;
      time_bias_.push_back(op.time_bias[head]);
      skip_.push_back(op.skip[head]);
      for (int n = 0; by_state_ && n < op.state_width; ++n) {
        decay_rate_.push_back(
            op.decay_rate[op.decays_by_head() ? head : head * op.state_width + n]);
      }
    }
  }

  void run(const Context& context) override {
    const auto segments = static_cast<int>(context.batch.segments.size());
    const int group_heads = op_.heads / op_.groups;
    const int runs = divide_up(group_heads, task_heads_);
    context.for_each(op_.groups * runs * segments, [&](int task, std::byte* /*scratch*/) {
      const int group = task / segments / runs;
      const int first = task / segments % runs * task_heads_;
      advance(context, context.batch.segments[task % segments], group * group_heads + first,
              std::min(task_heads_, group_heads - first));
    });
  }

 private:
  void advance(const Context& context, const Segment& segment, int head, int heads) const {
    const auto from = [&](Columns columns, int first) {
      const Rows rows = context.activations[columns.activation];
      return StridedRows{rows[segment.first_row] + columns.first + first,
                         static_cast<std::size_t>(rows.width)};
    };
    const int group = head / (op_.heads / op_.groups);
    const int first = head * op_.head_width;
    const std::size_t first_state = static_cast<std::size_t>(first) * op_.state_width;
    float* state = states_[segment.state] + first_state;
    std::fill_n(state, segment.position == 0 ? heads * op_.head_width * op_.state_width : 0, 0.0F);
    const Rows output = context.activations[op_.output];
    kernels_.scan({.values = from(op_.values, first),
                   .gates = from(op_.gates, first),
                   .steps = from(op_.steps, head),
                   .b = from(op_.selections, group * op_.state_width),
                   .c = from(op_.selections, (op_.groups + group) * op_.state_width),
                   .tokens = segment.rows,
                   .in_chunks = context.batch.phase == Phase::prompt,
                   .channels = heads * op_.head_width,
                   .state_width = op_.state_width,
                   .one_head = op_.head_width > 1,
                   .by_state = by_state_,
                   .decay_rate = by_state_ ? &decay_rate_[first_state] : &op_.decay_rate[head],
                   .time_bias = &time_bias_[first],
                   .skip = &skip_[first],
                   .state = state,
                   .output = output[segment.first_row] + first,
                   .output_stride = static_cast<std::size_t>(output.width)});
  }

  const ScanOp& op_;
  const MixerKernels& kernels_;
  OpStates states_;
  bool by_state_;
  int task_heads_;
  // The op's, for each channel.
  std::vector<float> decay_rate_;  ///< Empty unless `by_state_`.
  std::vector<float> time_bias_;
  std::vector<float> skip_;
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
                               .sigmoid_gates = op_.sigmoid_gates,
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

}  // namespace

std::unique_ptr<Operation> make_short_conv(const ShortConvOp& op, const Settings& settings,
                                           OpStates states) {
  return std::make_unique<ShortConvOperation>(op, settings, states);
}

std::unique_ptr<Operation> make_silu_conv(const SiluConvOp& op, const Settings& settings,
                                          OpStates states) {
  return std::make_unique<SiluConvOperation>(op, settings, states);
}

std::unique_ptr<Operation> make_scan(const ScanOp& op, const Settings& settings, OpStates states) {
  return std::make_unique<ScanOperation>(op, settings, states);
}

std::unique_ptr<Operation> make_delta_net(const DeltaNetOp& op, const Settings& settings,
                                          OpStates states) {
  return std::make_unique<DeltaNetOperation>(op, settings, states);
}

std::unique_ptr<Operation> make_carry(const CarryOp& op, OpStates states) {
  return std::make_unique<CarryOperation>(op, states);
}

}  // namespace kamerton::cpu
