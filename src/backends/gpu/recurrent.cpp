// The ops that keep a state: ShortConv, SiluConv, Scan, DeltaNet and Carry.

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <optional>
#include <set>

#include "backends/gpu/group_size.h"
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

Recipe recipe_for(const DeltaNetOp& op, std::string_view file) {
  Recipe recipe = recipe_for(op.conv);
  recipe.files.insert(recipe.files.end(), {"delta.cl", file});
  recipe.macros.insert({{"KEY_HEADS", op.key_heads},
                        {"KEY_WIDTH", op.key_width},
                        {"VALUE_HEADS", op.value_heads},
                        {"VALUE_WIDTH", op.value_width},
                        {"ADJACENT_VALUES", flag(op.adjacent_values)},
                        {"SIGMOID_GATES", flag(op.sigmoid_gates)}});
  return recipe;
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

/// That of `silu_conv`.
Grid convolution_grid(int channels, SegmentRun run) {
  return {groups_for(channels), run.count, divide_up(run.most_rows, int{convolved_rows})};
}

/// The rows of one launch, as kernels/pieces.cl takes them.
struct Pieces {
  const Buffer& batch;
  SegmentRun run;  ///< Its `first` is an offset in the batch.
  bool are_prompts = false;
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
    const auto advance_run = [&](SegmentRun run, bool are_prompts) {
      run.first = batch.segment_offset(run.first);
      if (run.count > 0) {
        advance(queue, inputs_, *states_.buffer, {batch.buffer, run, are_prompts});
      }
    };
    advance_run(batch.packed.single_rows(), false);
    for (const auto& [pieces, copies] : batch.packed.rounds()) {
      advance_run(pieces, true);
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
               false,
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
    const auto& [batch, run, are_prompts, kept] = pieces;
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
        state_floats_(history_floats(op.conv) * op.dilation),
        strip_(strip_of(resources, op.input)),
        accumulates_(op.accumulates),
        kernel_(resources.kernel(recipe_for(op.conv, false, op.dilation), "silu_conv")),
        output_(resources.activation(op.output)),
        weights_(resources.upload(op.conv.weights)),
        bias_(resources.upload(op.bias)) {}

 private:
  void advance(Queue& queue, const Inputs& inputs, const Buffer& states,
               const Pieces& pieces) const override {
    const auto& [batch, run, are_prompts, kept] = pieces;
    queue.launch(kernel_, convolution_grid(channels_, run), only(inputs), output_, weights_, bias_,
                 states, batch, run.first, kept, channels_, state_floats_, strip_, channels_,
                 flag(accumulates_));
  }

  int channels_;
  int state_floats_;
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
    const auto& [batch, run, are_prompts, kept] = pieces;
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
        op_(op),
        input_width_(resources.width(op.input)),
        drive_width_(op.conv.channels() + 4 * op.value_heads),
        output_(resources.activation(op.output)),
        weights_(resources.upload(op.conv.weights)),
        timings_(resources.upload(timings_of(op))),
        norm_(resources.upload(op.output_norm.weight)),
        readers_(resources.allocate(
            sizeof(int) * op.key_heads * std::max(resources.limits().segments, max_decode_rows),
            &MemoryUse::scratch)),
        drives_(resources.scratch(Scratch::hidden,
                                  sizeof(float) * drive_width_ * resources.limits().rows)) {
    const Traits& device = resources.context().traits();
    build_step(resources,
               device.is_gpu ? std::min<int>(512, device.largest_work_group) : group_lanes);

    const int team = device.language == Language::glsl
                         ? std::gcd(op.key_width / 4, std::min(8, device.subgroup_sizes[0]))
                         : 1;
    const int own_columns = team >= 4 ? 2 : 1;
    column_groups_ = divide_up(op.value_width, group_lanes / team * own_columns);
    Recipe prompt = recipe_for(op, "delta_prompt.cl");
    prompt.macros.insert({{"RULE_TEAM", team},
                          {"RULE_COLUMNS", own_columns},
                          {"RULE_TOKENS", 8},
                          {"OUTPUT_TEAM", output_team},
                          {"ON_CPU", flag(!device.is_gpu)}});
    convolve_ = resources.kernel(prompt, "silu_conv");
    weigh_ = resources.kernel(prompt, "delta_factors");
    rule_ = resources.kernel(prompt, "delta_rule");
    gate_ = resources.kernel(prompt, "delta_output");
  }

 private:
  /// The lanes of `delta_output` that share a head.
  static constexpr int output_team = 8;

  /// Many lanes leave each little of the matrix, so it takes as many as the device has room for.
  void build_step(Resources& resources, int lanes) {
    const bool counts_readers = resources.context().traits().language == Language::glsl;
    Recipe recipe = recipe_for(op_, "delta_step.cl");
    recipe.macros["COUNTS_READERS"] = flag(counts_readers);
    for (bool built = false; !built;) {
      try {
        recipe.macros["STEP_LANES"] = lanes;
        step_ = resources.kernel(recipe, "delta_step");
        built = true;
      } catch (const GroupSizeError& error) {
        KAMERTON_ASSERT(error.most_lanes() < lanes);
        lanes = error.most_lanes() / group_lanes * group_lanes;
      }
    }
    if (!counts_readers) {
      advance_keys_ = resources.kernel(recipe, "advance_key_history");
    }
  }

  /// Each head's decay rate and time bias.
  static std::vector<float> timings_of(const DeltaNetOp& op) {
    std::vector<float> timings;
    for (int head = 0; head < op.value_heads; ++head) {
      timings.insert(timings.end(), {op.decay_rate[head], op.time_bias[head]});
    }
    return timings;
  }

  void advance(Queue& queue, const Inputs& inputs, const Buffer& states,
               const Pieces& pieces) const override {
    const auto& [batch, run, are_prompts, kept] = pieces;
    const Buffer& input = only(inputs);
    if (!are_prompts) {
      queue.launch(step_, {op_.value_heads, run.count}, input, output_, states, batch, run.first,
                   kept, weights_, timings_, norm_, readers_, op_.l2_epsilon,
                   op_.output_norm.epsilon);
      if (advance_keys_) {
        queue.launch(*advance_keys_, {groups_for(2 * op_.key_heads * op_.key_width), run.count},
                     input, states, batch, run.first, kept, weights_);
      }
      return;
    }
    const int channels = op_.conv.channels();
    const int state_floats =
        history_floats(op_.conv) + op_.value_heads * op_.key_width * op_.value_width;
    queue.launch(convolve_, convolution_grid(channels, run), input, drives_, weights_, Buffer(),
                 states, batch, run.first, kept, channels, state_floats, Strip{0, input_width_},
                 drive_width_, flag(false));
    queue.launch(weigh_, {run.most_rows, run.count}, input, drives_, batch, run.first, kept,
                 timings_, op_.l2_epsilon);
    queue.launch(rule_, {op_.value_heads * column_groups_, run.count}, drives_, output_, states,
                 batch, run.first, kept);
    queue.launch(gate_, {groups_for(op_.value_heads * output_team), run.count, run.most_rows},
                 input, output_, batch, run.first, kept, norm_, op_.output_norm.epsilon);
  }

  const DeltaNetOp& op_;
  int input_width_;
  int drive_width_;
  int column_groups_ = 0;  ///< The work-groups of `delta_rule` that share a head.
  Kernel step_;
  std::optional<Kernel> advance_keys_;
  Kernel convolve_;
  Kernel weigh_;
  Kernel rule_;
  Kernel gate_;
  const Buffer& output_;
  const Buffer& weights_;
  const Buffer& timings_;
  const Buffer& norm_;
  const Buffer& readers_;
  const Buffer& drives_;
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
    const auto& [batch, run, are_prompts, kept] = pieces;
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
