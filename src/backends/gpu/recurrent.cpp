// The ops that keep a state: ShortConv, SiluConv, Scan, DeltaNet and Carry.

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "backends/gpu/operation.h"

namespace kamerton::gpu {
namespace {

Recipe recipe_for(const ChannelConv& conv, bool centered = false, int dilation = 1) {
  return {.files = {"pieces.cl", "convolution.cl"},
          .macros = {{"TAPS", conv.taps},
                     {"DILATION", dilation},
                     {"LEAD", centered ? conv.taps / 2 : 0}},
          .strict = true};
}

Recipe recipe_for(const DeltaNetOp& op) {
  return {
      .files = {"pieces.cl", "delta.cl"}, .macros = {{"KEY_WIDTH", op.key_width}}, .strict = true};
}

/// The lanes that share a column's state, with at most 16 floats each.
int team_for(const ScanOp& op) {
  return static_cast<int>(std::bit_ceil<unsigned>(std::max(4, divide_up(op.state_width, 16))));
}

Recipe recipe_for(const ScanOp& op) {
  return {.files = {"pieces.cl", "scan.cl"},
          .macros = {{"STATE_WIDTH", op.state_width},
                     {"TEAM", team_for(op)},
                     {"DECAYS_BY_HEAD", flag(op.decays_by_head())}},
          .strict = true};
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

/// Where the rows of each activation that an op reads are.
using Inputs = std::map<ActivationId, const Buffer*>;

/// Decides which rows advance an op's states, and when. The kernels leave a tentative segment's
/// state alone, so its inputs are saved, and `accept` runs the same kernels on those that are kept.
class Recurrent : public Operation {
 public:
  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    const auto is_tentative = [&](const Segment& each) { return batch.host.is_tentative(each); };
    if (std::ranges::any_of(batch.host.segments, is_tentative)) {
      for (const auto& [id, saved] : saved_) {
        const int floats = rows * resources_.width(id);
        queue.launch(save_, {groups_for(floats)}, *inputs_.at(id), *saved, floats);
      }
    }
    const auto advance_run = [&](SegmentRun run) {
      if (run.count > 0) {
        advance(queue, inputs_, *states_.buffer, {batch.buffer, run});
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
    if (!saved_.empty()) {
      advance(queue, saved_, *states_.buffer,
              {Buffer(),
               {.count = 1, .most_rows = kept.rows},
               {kept.first_row, kept.rows, kept.position, kept.state}});
    }
  }

 protected:
  /// An op without an input never changes a state.
  Recurrent(Resources& resources, const Slots& states, const std::set<ActivationId>& inputs)
      : resources_(resources), states_(states) {
    for (const ActivationId id : inputs) {
      inputs_[id] = &resources.activation(id);
      if (resources.limits().drafts) {
        saved_[id] = &resources.allocate(sizeof(float) * max_decode_rows * resources.width(id),
                                         &MemoryUse::scratch);
      }
    }
    if (!saved_.empty()) {
      save_ = resources.kernel({{"rows.cl"}}, "copy_rows");
    }
  }

 private:
  virtual void advance(Queue& queue, const Inputs& inputs, const Buffer& states,
                       const Pieces& pieces) const = 0;

  const Resources& resources_;
  Slots states_;
  Inputs inputs_;
  Inputs saved_;
  Kernel save_;
};

/// For an op that reads one activation.
const Buffer& only(const Inputs& inputs) {
  return *inputs.begin()->second;
}

class ShortConv final : public Recurrent {
 public:
  ShortConv(Resources& resources, const Slots& states, const ShortConvOp& op)
      : Recurrent(resources, states, {op.input}),
        channels_(op.conv.channels()),
        kernel_(resources.kernel(recipe_for(op.conv, op.centered), "short_conv")),
        output_(resources.activation(op.output)),
        weights_(resources.upload(op.conv.weights)) {}

 private:
  void advance(Queue& queue, const Inputs& inputs, const Buffer& states,
               const Pieces& pieces) const override {
    const auto& [batch, run, kept] = pieces;
    queue.launch(kernel_, {groups_for(channels_), run.count}, only(inputs), output_, weights_,
                 states, batch, run.first, kept, channels_);
  }

  int channels_;
  Kernel kernel_;
  const Buffer& output_;
  const Buffer& weights_;
};

class SiluConv final : public Recurrent {
 public:
  static_assert(SiluConvOp::max_history <= convolved_rows && max_decode_rows <= convolved_rows);

  SiluConv(Resources& resources, const Slots& states, const SiluConvOp& op)
      : Recurrent(resources, states, {op.input.activation}),
        channels_(op.conv.channels()),
        strip_(strip_of(resources, op.input)),
        accumulates_(op.accumulates),
        kernel_(resources.kernel(recipe_for(op.conv, false, op.dilation), "silu_conv")),
        output_(resources.activation(op.output)),
        weights_(resources.upload(op.conv.weights)),
        bias_(resources.upload(op.bias)) {}

 private:
  void advance(Queue& queue, const Inputs& inputs, const Buffer& states,
               const Pieces& pieces) const override {
    const auto& [batch, run, kept] = pieces;
    queue.launch(kernel_,
                 {groups_for(channels_), run.count, divide_up(run.most_rows, int{convolved_rows})},
                 only(inputs), output_, weights_, bias_, states, batch, run.first, kept, channels_,
                 strip_, flag(accumulates_));
  }

  int channels_;
  Strip strip_;
  bool accumulates_;
  Kernel kernel_;
  const Buffer& output_;
  const Buffer& weights_;
  const Buffer& bias_;
};

class Scan final : public Recurrent {
 public:
  Scan(Resources& resources, const Slots& states, const ScanOp& op)
      : Recurrent(resources, states,
                  {op.values.activation, op.gates.activation, op.steps.activation,
                   op.selections.activation}),
        op_(op),
        shape_{.head_width = op.head_width,
               .groups = op.groups,
               .group_columns = op.heads / op.groups * op.head_width,
               .values = strip_of(resources, op.values),
               .gates = strip_of(resources, op.gates),
               .steps = strip_of(resources, op.steps),
               .selections = strip_of(resources, op.selections)},
        kernel_(resources.kernel(recipe_for(op), "scan")),
        output_(resources.activation(op.output)),
        decay_rate_(resources.upload(op.decay_rate)),
        time_bias_(resources.upload(op.time_bias)),
        skip_(resources.upload(op.skip)) {}

 private:
  void advance(Queue& queue, const Inputs& inputs, const Buffer& states,
               const Pieces& pieces) const override {
    const auto& [batch, run, kept] = pieces;
    queue.launch(kernel_, {groups_for(shape_.group_columns * team_for(op_)), run.count, op_.groups},
                 *inputs.at(op_.values.activation), *inputs.at(op_.gates.activation),
                 *inputs.at(op_.steps.activation), *inputs.at(op_.selections.activation), output_,
                 states, batch, run.first, kept, decay_rate_, time_bias_, skip_, shape_);
  }

  const ScanOp& op_;
  ScanShape shape_;
  Kernel kernel_;
  const Buffer& output_;
  const Buffer& decay_rate_;
  const Buffer& time_bias_;
  const Buffer& skip_;
};

class DeltaNet final : public Recurrent {
 public:
  DeltaNet(Resources& resources, const Slots& states, const DeltaNetOp& op)
      : Recurrent(resources, states, {op.input}),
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
        input_(resources.activation(op.input)),
        output_(resources.activation(op.output)),
        weights_(resources.upload(op.conv.weights)),
        decay_rate_(resources.upload(op.decay_rate)),
        time_bias_(resources.upload(op.time_bias)),
        norm_(resources.upload(op.output_norm.weight)) {}

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    Recurrent::enqueue(queue, batch, rows);
    queue.launch(gate_, {shape_.value_heads, rows}, input_, output_, norm_, shape_);
  }

 private:
  void advance(Queue& queue, const Inputs& inputs, const Buffer& states,
               const Pieces& pieces) const override {
    const auto& [batch, run, kept] = pieces;
    queue.launch(convolve_, {groups_for(channels_), run.count}, only(inputs), weights_, states,
                 batch, run.first, kept, channels_, shape_);
    queue.launch(rule_, {groups_for(shape_.value_heads * shape_.value_width), run.count},
                 only(inputs), output_, states, batch, run.first, kept, decay_rate_, time_bias_,
                 shape_);
  }

  int channels_;
  DeltaShape shape_;
  Kernel convolve_;
  Kernel rule_;
  Kernel gate_;
  const Buffer& input_;
  const Buffer& output_;
  const Buffer& weights_;
  const Buffer& decay_rate_;
  const Buffer& time_bias_;
  const Buffer& norm_;
};

class Carry final : public Recurrent {
 public:
  Carry(Resources& resources, const Slots& states, const CarryOp& op)
      : Recurrent(resources, states, op.input ? std::set{*op.input} : std::set<ActivationId>()),
        width_(op.width),
        kernel_(resources.kernel(recipe_for(ChannelConv{.taps = 2}), "carry")),
        output_(resources.activation(op.output)) {}

 private:
  void advance(Queue& queue, const Inputs& inputs, const Buffer& states,
               const Pieces& pieces) const override {
    const auto& [batch, run, kept] = pieces;
    queue.launch(kernel_, {groups_for(width_), run.count}, inputs.empty() ? none_ : only(inputs),
                 output_, states, batch, run.first, kept, width_);
  }

  int width_;
  Buffer none_;
  Kernel kernel_;
  const Buffer& output_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const ShortConvOp& op) {
  return std::make_unique<ShortConv>(shop.resources, shop.cache.front(), op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const SiluConvOp& op) {
  return std::make_unique<SiluConv>(shop.resources, shop.cache.front(), op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const ScanOp& op) {
  return std::make_unique<Scan>(shop.resources, shop.cache.front(), op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const DeltaNetOp& op) {
  return std::make_unique<DeltaNet>(shop.resources, shop.cache.front(), op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const CarryOp& op) {
  return std::make_unique<Carry>(shop.resources, shop.cache.front(), op);
}

}  // namespace kamerton::gpu
