// The ops that keep a state: ShortConv, DeltaNet and Carry.

#include "backends/opencl/operation.h"

namespace kamerton::opencl {
namespace {

Recipe recipe_for(const ChannelConv& conv, bool centered = false) {
  return {{"convolution.cl"}, {{"TAPS", conv.taps}, {"LEAD", centered ? conv.taps / 2 : 0}}};
}

int history_floats(const ChannelConv& conv) {
  return (conv.taps - 1) * conv.channels();
}

/// Calls `advance(first piece, pieces)` for the single rows, and then for each round of the prompts
/// before it takes that round's snapshots.
template <typename Advance>
void advance_in_rounds(Queue& queue, const DeviceBatch& batch, const Slots& states,
                       const Advance& advance) {
  const auto advance_run = [&](SegmentRun run) {
    if (run.count > 0) {
      advance(run.first, run.count);
    }
  };
  advance_run(batch.packed.single_rows());
  for (const auto& [pieces, copies] : batch.packed.rounds()) {
    advance_run(pieces);
    for (const auto& [from, to] : copies) {
      queue.copy(*states.buffer, from * states.bytes, to * states.bytes, states.bytes);
    }
  }
}

class ShortConv final : public Operation {
 public:
  ShortConv(Resources& resources, const Slots& states, const ShortConvOp& op)
      : channels_(op.conv.channels()),
        kernel_(resources.kernel(recipe_for(op.conv, op.centered), "short_conv")),
        input_(resources.activation(op.input)),
        output_(resources.activation(op.output)),
        weights_(resources.upload(op.conv.weights)),
        states_(states) {}

  void enqueue(Queue& queue, const DeviceBatch& batch, int /*rows*/) const override {
    advance_in_rounds(queue, batch, states_, [&](int first, int pieces) {
      queue.launch(kernel_, {groups_for(channels_), pieces}, input_, output_, weights_,
                   *states_.buffer, batch.buffer, first, channels_);
    });
  }

 private:
  int channels_;
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& output_;
  const Buffer& weights_;
  Slots states_;
};

class DeltaNet final : public Operation {
 public:
  DeltaNet(Resources& resources, const Slots& states, const DeltaNetOp& op)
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
        states_(states) {}

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    advance_in_rounds(queue, batch, states_, [&](int first, int pieces) {
      queue.launch(convolve_, {groups_for(channels_), pieces}, input_, weights_, *states_.buffer,
                   batch.buffer, first, channels_, shape_);
      queue.launch(advance_, {groups_for(shape_.value_heads * shape_.value_width), pieces}, input_,
                   output_, *states_.buffer, batch.buffer, first, decay_rate_, time_bias_, shape_);
    });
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
  Slots states_;
};

class Carry final : public Operation {
 public:
  Carry(Resources& resources, const Slots& states, const CarryOp& op)
      : width_(op.width),
        has_input_(op.input.has_value()),
        kernel_(resources.kernel(recipe_for({.taps = 2}), "carry")),
        input_(resources.activation(op.input.value_or(op.output))),
        output_(resources.activation(op.output)),
        states_(states) {}

  void enqueue(Queue& queue, const DeviceBatch& batch, int /*rows*/) const override {
    advance_in_rounds(queue, batch, states_, [&](int first, int pieces) {
      queue.launch(kernel_, {groups_for(width_), pieces}, input_, output_, *states_.buffer,
                   batch.buffer, first, width_, flag(has_input_));
    });
  }

 private:
  int width_;
  bool has_input_;
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& output_;
  Slots states_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const ShortConvOp& op) {
  return std::make_unique<ShortConv>(shop.resources, shop.cache.front(), op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const DeltaNetOp& op) {
  return std::make_unique<DeltaNet>(shop.resources, shop.cache.front(), op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const CarryOp& op) {
  return std::make_unique<Carry>(shop.resources, shop.cache.front(), op);
}

}  // namespace kamerton::opencl
