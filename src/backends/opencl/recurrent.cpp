// The ops that keep a state: ShortConv and DeltaNet.

#include "backends/opencl/operation.h"

namespace kamerton::opencl {
namespace {

Recipe recipe_for(const ChannelConv& conv, bool centered = false) {
  return {{"convolution.cl"}, {{"TAPS", conv.taps}, {"LEAD", centered ? conv.taps / 2 : 0}}};
}

int history_floats(const ChannelConv& conv) {
  return (conv.taps - 1) * conv.channels();
}

class ShortConv final : public Operation {
 public:
  ShortConv(Resources& resources, const ShortConvOp& op)
      : channels_(op.conv.channels()),
        kernel_(resources.kernel(recipe_for(op.conv, op.centered), "short_conv")),
        input_(resources.activation(op.input)),
        output_(resources.activation(op.output)),
        weights_(resources.upload(op.conv.weights)),
        states_(resources.add_states(history_floats(op.conv))) {}

  void enqueue(Queue& queue, const Step& step, int /*rows*/) const override {
    queue.launch(kernel_, {groups_for(channels_), static_cast<int>(step.batch.segments.size())},
                 input_, output_, weights_, states_, step.buffer, channels_);
  }

 private:
  int channels_;
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& output_;
  const Buffer& weights_;
  const Buffer& states_;
};

class DeltaNet final : public Operation {
 public:
  DeltaNet(Resources& resources, const DeltaNetOp& op)
      : channels_(op.conv.channels()),
        shape_{.key_heads = op.key_heads,
               .value_heads = op.value_heads,
               .value_width = op.value_width,
               .input_width = resources.width(op.input),
               .history_floats = history_floats(op.conv),
               .state_floats = history_floats(op.conv) + op.key_width * resources.width(op.output),
               .l2_epsilon = op.l2_epsilon,
               .norm_epsilon = op.output_norm.epsilon},
        convolve_(resources.kernel(recipe_for(op.conv), "delta_conv")),
        advance_(resources.kernel({{"delta.cl"}, {{"KEY_WIDTH", op.key_width}}}, "delta_rule")),
        gate_(resources.kernel({{"delta.cl"}, {{"KEY_WIDTH", op.key_width}}}, "delta_output")),
        input_(resources.activation(op.input)),
        output_(resources.activation(op.output)),
        weights_(resources.upload(op.conv.weights)),
        decay_rate_(resources.upload(op.decay_rate)),
        time_bias_(resources.upload(op.time_bias)),
        norm_(resources.upload(op.output_norm.weight)),
        states_(resources.add_states(shape_.state_floats)) {}

  void enqueue(Queue& queue, const Step& step, int rows) const override {
    const auto segments = static_cast<int>(step.batch.segments.size());
    queue.launch(convolve_, {groups_for(channels_), segments}, input_, weights_, states_,
                 step.buffer, channels_, shape_);
    queue.launch(advance_, {groups_for(shape_.value_heads * shape_.value_width), segments}, input_,
                 output_, states_, step.buffer, decay_rate_, time_bias_, shape_);
    queue.launch(gate_, {shape_.value_heads, rows}, input_, output_, norm_, shape_);
  }

 private:
  int channels_;
  DeltaShape shape_;
  Kernel convolve_;
  Kernel advance_;
  Kernel gate_;
  const Buffer& input_;
  const Buffer& output_;
  const Buffer& weights_;
  const Buffer& decay_rate_;
  const Buffer& time_bias_;
  const Buffer& norm_;
  const Buffer& states_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const ShortConvOp& op) {
  return std::make_unique<ShortConv>(shop.resources, op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const DeltaNetOp& op) {
  return std::make_unique<DeltaNet>(shop.resources, op);
}

}  // namespace kamerton::opencl
