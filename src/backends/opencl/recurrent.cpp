// The ops that keep a state: ShortConv, DeltaNet and Carry.

#include <algorithm>
#include <optional>

#include "backends/opencl/operation.h"

namespace kamerton::opencl {
namespace {

Recipe recipe_for(const ChannelConv& conv, bool centered = false) {
  return {.files = {"pieces.cl", "convolution.cl"},
          .macros = {{"TAPS", conv.taps}, {"LEAD", centered ? conv.taps / 2 : 0}},
          .strict = true};
}

Recipe recipe_for(const DeltaNetOp& op) {
  return {
      .files = {"pieces.cl", "delta.cl"}, .macros = {{"KEY_WIDTH", op.key_width}}, .strict = true};
}

int history_floats(const ChannelConv& conv) {
  return (conv.taps - 1) * conv.channels();
}

/// The rows of one launch, as kernels/pieces.cl takes them.
struct Pieces {
  const Buffer& batch;
  SegmentRun run;
  PackedSegment kept{};
};

/// Decides which rows advance an op's states, and when. The kernels leave a tentative segment's
/// state alone, so its inputs are saved, and `accept` runs the same kernels on those that are kept.
class Recurrent : public Operation {
 public:
  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    const auto is_tentative = [&](const Segment& each) { return batch.host.is_tentative(each); };
    if (saves() && std::ranges::any_of(batch.host.segments, is_tentative)) {
      const int floats = rows * saved_width_;
      queue.launch(save_, {groups_for(floats)}, input_, saved_, floats);
    }
    const auto advance_run = [&](SegmentRun run) {
      if (run.count > 0) {
        advance(queue, input_, *states_.buffer, {batch.buffer, run});
      }
    };
    advance_run(batch.packed.single_rows());
    for (const auto& [pieces, copies] : batch.packed.rounds()) {
      advance_run(pieces);
      for (const auto& [from, to] : copies) {
        queue.copy(*states_.buffer, from * states_.bytes, to * states_.bytes, states_.bytes);
      }
    }
  }

  void accept(Queue& queue, const Segment& kept) const final {
    if (saves()) {
      advance(queue, saved_, *states_.buffer,
              {Buffer(), {.count = 1}, {kept.first_row, kept.rows, kept.position, kept.state}});
    }
  }

 protected:
  /// An op without an input never changes a state.
  Recurrent(Resources& resources, const Slots& states, std::optional<ActivationId> input)
      : input_(input ? resources.activation(*input) : none_),
        states_(states),
        saved_width_(input && resources.limits().drafts ? resources.width(*input) : 0),
        saved_(resources.allocate(sizeof(float) * max_decode_rows * saved_width_,
                                  &MemoryUse::scratch)),
        save_(saves() ? resources.kernel({{"rows.cl"}}, "copy_rows") : Kernel()) {}

  [[nodiscard]] const Buffer& input() const { return input_; }

 private:
  [[nodiscard]] bool saves() const { return saved_width_ > 0; }

  virtual void advance(Queue& queue, const Buffer& input, const Buffer& states,
                       const Pieces& pieces) const = 0;

  Buffer none_;
  const Buffer& input_;
  Slots states_;
  int saved_width_;
  const Buffer& saved_;
  Kernel save_;
};

class ShortConv final : public Recurrent {
 public:
  ShortConv(Resources& resources, const Slots& states, const ShortConvOp& op)
      : Recurrent(resources, states, op.input),
        channels_(op.conv.channels()),
        kernel_(resources.kernel(recipe_for(op.conv, op.centered), "short_conv")),
        output_(resources.activation(op.output)),
        weights_(resources.upload(op.conv.weights)) {}

 private:
  void advance(Queue& queue, const Buffer& input, const Buffer& states,
               const Pieces& pieces) const override {
    const auto& [batch, run, kept] = pieces;
    queue.launch(kernel_, {groups_for(channels_), run.count}, input, output_, weights_, states,
                 batch, run.first, kept, channels_);
  }

  int channels_;
  Kernel kernel_;
  const Buffer& output_;
  const Buffer& weights_;
};

class DeltaNet final : public Recurrent {
 public:
  DeltaNet(Resources& resources, const Slots& states, const DeltaNetOp& op)
      : Recurrent(resources, states, op.input),
        channels_(op.conv.channels()),
        shape_{.key_heads = op.key_heads,
               .value_heads = op.value_heads,
               .adjacent_values = flag(op.adjacent_values),
               .value_width = op.value_width,
               .input_width = resources.width(op.input),
               .history_floats = history_floats(op.conv),
               .state_floats = history_floats(op.conv) + op.key_width * resources.width(op.output),
               .l2_epsilon = op.l2_epsilon,
               .norm_epsilon = op.output_norm.epsilon,
               .sigmoid_gates = flag(op.sigmoid_gates)},
        convolve_(resources.kernel(recipe_for(op.conv), "delta_conv")),
        rule_(resources.kernel(recipe_for(op), "delta_rule")),
        gate_(resources.kernel(recipe_for(op), "delta_output")),
        output_(resources.activation(op.output)),
        weights_(resources.upload(op.conv.weights)),
        decay_rate_(resources.upload(op.decay_rate)),
        time_bias_(resources.upload(op.time_bias)),
        norm_(resources.upload(op.output_norm.weight)) {}

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    Recurrent::enqueue(queue, batch, rows);
    queue.launch(gate_, {shape_.value_heads, rows}, input(), output_, norm_, shape_);
  }

 private:
  void advance(Queue& queue, const Buffer& input, const Buffer& states,
               const Pieces& pieces) const override {
    const auto& [batch, run, kept] = pieces;
    queue.launch(convolve_, {groups_for(channels_), run.count}, input, weights_, states, batch,
                 run.first, kept, channels_, shape_);
    queue.launch(rule_, {groups_for(shape_.value_heads * shape_.value_width), run.count}, input,
                 output_, states, batch, run.first, kept, decay_rate_, time_bias_, shape_);
  }

  int channels_;
  DeltaShape shape_;
  Kernel convolve_;
  Kernel rule_;
  Kernel gate_;
  const Buffer& output_;
  const Buffer& weights_;
  const Buffer& decay_rate_;
  const Buffer& time_bias_;
  const Buffer& norm_;
};

class Carry final : public Recurrent {
 public:
  Carry(Resources& resources, const Slots& states, const CarryOp& op)
      : Recurrent(resources, states, op.input),
        width_(op.width),
        kernel_(resources.kernel(recipe_for(ChannelConv{.taps = 2}), "carry")),
        output_(resources.activation(op.output)) {}

 private:
  void advance(Queue& queue, const Buffer& input, const Buffer& states,
               const Pieces& pieces) const override {
    const auto& [batch, run, kept] = pieces;
    queue.launch(kernel_, {groups_for(width_), run.count}, input, output_, states, batch, run.first,
                 kept, width_);
  }

  int width_;
  Kernel kernel_;
  const Buffer& output_;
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
