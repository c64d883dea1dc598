#include "backends/cuda/mixers.h"

#include <algorithm>
#include <functional>
#include <numbers>

#include "backends/cuda/kernels/limits.h"

namespace kamerton::cuda {
namespace {

static_assert(token_by_token_bytes({.key_width = max_delta_width, .value_width = max_delta_width}) <
              least_block_shared_bytes);

ConvLayer make_conv(const ChannelConv& conv, StateSlots states, Arena& arena) {
  const std::size_t channels = conv.channels();
  std::vector<float> weights(channels * padded_taps(conv.taps));
  for (std::size_t channel = 0; channel < channels; ++channel) {
    std::copy_n(&conv.weights[channel * conv.taps], conv.taps,
                &weights[(channel + 1) * padded_taps(conv.taps) - conv.taps]);
  }
  return {.channels = conv.channels(),
          .taps = conv.taps,
          .weights = arena.constant(weights),
          .states = states};
}

/// Weights that yield the input before.
ChannelConv delay(int channels) {
  ChannelConv conv{.taps = 2, .weights = std::vector<float>(std::size_t{2} * channels)};
  for (std::size_t older = 0; older < conv.weights.size(); older += 2) {
    conv.weights[older] = 1;
  }
  return conv;
}

/// The same convolution with its taps side by side.
ChannelConv undilated(const SiluConvOp& op) {
  const std::size_t taps = op.history() + 1;
  ChannelConv conv{.taps = op.history() + 1,
                   .weights = std::vector<float>(taps * op.conv.channels())};
  for (std::size_t index = 0; index < op.conv.weights.size(); ++index) {
    conv.weights[index / op.conv.taps * taps + index % op.conv.taps * op.dilation] =
        op.conv.weights[index];
  }
  return conv;
}

ColumnView place_drafts(std::size_t width, const StageLimits& limits, Arena& arena) {
  return {arena.scratch<float>(limits.drafts ? max_decode_rows * width : 0),
          static_cast<std::uint32_t>(width)};
}

float* place_drafts(const ConvLayer& layer, const StageLimits& limits, Arena& arena) {
  return place_drafts(layer.input_width, limits, arena).first;
}

/// Counters for each entry of a list of single rows.
std::uint32_t* place_arrivals(std::size_t each, const StageLimits& limits, Arena& arena) {
  return arena.constant(
      std::vector<std::uint32_t>(each * std::max(limits.segments, max_decode_rows)));
}

bool lies_in_first_row(const float* address, const float* rows, std::size_t width) {
  return !std::less()(address, rows) && std::less()(address, rows + width);
}

/// Calls `advance(pieces)` for each round of the batch's prompts, and then takes its snapshots. A
/// copy is also a fence, which the next round needs: its kernels read the state early.
template <typename Advance>
void advance_in_rounds(const Context& context, const StateSlots& states, const Advance& advance) {
  for (const auto& [pieces, copies] : context.buffer.rounds()) {
    if (pieces.count > 0) {
      advance(context.buffer.list(pieces));
    }
    for (const auto& [from, to] : copies) {
      context.stream.copy(states[to], states[from], states.bytes());
    }
  }
}

}  // namespace

ColumnView view_of(Columns columns, const Program& program, std::span<float* const> activations) {
  float* rows = activations[columns.activation];
  return {rows != nullptr ? rows + columns.first : nullptr,
          static_cast<std::uint32_t>(program.activations[columns.activation].width)};
}

Convolution::Convolution(const ShortConvOp& op, std::span<float* const> activations,
                         StateSlots states, const StageLimits& limits, Arena& arena)
    : layer_(make_conv(op.conv, states, arena)),
      kind_(op.centered ? ConvKind::centered : ConvKind::gated),
      advances_(!op.centered) {
  layer_.input = activations[op.input];
  layer_.output = activations[op.output];
  layer_.output_width = layer_.channels;
  layer_.input_width = 3 * layer_.output_width;
  layer_.drafts = place_drafts(layer_, limits, arena);
}

Convolution::Convolution(const SiluConvOp& op, const Program& program,
                         std::span<float* const> activations, StateSlots states,
                         const StageLimits& limits, Arena& arena)
    : layer_(make_conv(undilated(op), states, arena)), kind_(ConvKind::silu), advances_(true) {
  const ColumnView input = view_of(op.input, program, activations);
  layer_.input = input.first;
  layer_.input_width = input.pitch;
  layer_.output = activations[op.output];
  layer_.output_width = layer_.channels;
  layer_.drafts = place_drafts(layer_, limits, arena);
  layer_.bias = arena.constant(op.bias);
  layer_.accumulates = op.accumulates;
}

Convolution::Convolution(const CarryOp& op, std::span<float* const> activations, StateSlots states,
                         const StageLimits& limits, Arena& arena)
    : layer_(make_conv(delay(op.width), states, arena)),
      kind_(ConvKind::plain),
      advances_(op.input.has_value()) {
  layer_.input = op.input ? activations[*op.input] : nullptr;
  layer_.output = activations[op.output];
  layer_.input_width = layer_.output_width = op.width;
  layer_.drafts = place_drafts(layer_, limits, arena);
}

void Convolution::enqueue(const Context& context, const ChainLink& link) const {
  const auto advance = [&](const SegmentList& list) {
    convolve(context.stream, layer_, kind_, list, link);
  };
  if (context.batch.single_rows.count > 0) {
    advance(context.batch.single_rows);
  }
  advance_in_rounds(context, layer_.states, advance);
}

Scan::Scan(const ScanOp& op, const Program& program, std::span<float* const> activations,
           StateSlots states, const StageLimits& limits, Arena& arena) {
  const auto view = [&](Columns columns) { return view_of(columns, program, activations); };
  std::vector<float> rates = op.decay_rate;
  for (float& rate : rates) {
    rate *= std::numbers::log2e_v<float>;
  }
  layer_ = {
      .inputs = {view(op.values), view(op.steps), view(op.selections)},
      .gates = view(op.gates),
      .output = view({op.output}),
      .heads = op.heads,
      .head_width = op.head_width,
      .groups = op.groups,
      .state_width = op.state_width,
      .decays_by_head = op.decays_by_head(),
      .decay_rate = arena.constant(rates),
      .time_bias = arena.constant(op.time_bias),
      .skip = arena.constant(op.skip),
      .states = states,
      .arrivals = place_arrivals(op.groups, limits, arena),
      .finishers = arena.constant(std::vector<std::uint32_t>(op.groups)),
  };
  layer_.drafts = {place_drafts(layer_.channels(), limits, arena),
                   place_drafts(op.heads, limits, arena),
                   place_drafts(layer_.selections(), limits, arena)};
}

bool Scan::can_absorb(const Convolution& op) const {
  const ConvLayer& conv = op.layer();
  const auto convolved = [&](const ColumnView& view) {
    return lies_in_first_row(view.first, conv.output, conv.output_width);
  };
  return op.kind() == ConvKind::silu && conv.taps <= usual_taps && !conv.accumulates &&
         layer_.decays_by_head && conv.channels == layer_.channels() + layer_.selections() &&
         layer_.inputs.values.first == conv.output &&
         layer_.inputs.selections.first == conv.output + layer_.channels() &&
         !convolved(layer_.inputs.steps) && !convolved(layer_.gates) &&
         !lies_in_first_row(conv.input, layer_.output.first, layer_.output.pitch);
}

bool Scan::can_absorb(const NormLayer& norm) const {
  return norm.input == layer_.output.first && norm.output == norm.input &&
         norm.stretches == layer_.groups && layer_.state_width > ScanLayer::narrow_state;
}

void Scan::enqueue(const Context& context, const ScanRows& pass) const {
  if (const SegmentList& list = context.batch.single_rows; list.count > 0) {
    scan_single_rows(context.stream, layer_, pass.neighbours, list, pass.link);
  }
  if (const ConvLayer& conv = pass.neighbours.conv; conv.channels > 0) {
    advance_in_rounds(context, conv.states, [](const SegmentList& /*no prompts*/) {});
  }
  advance_in_rounds(context, layer_.states,
                    [&](const SegmentList& list) { scan_prompts(context.stream, layer_, list); });
}

DeltaNet::DeltaNet(const DeltaNetOp& op, std::span<float* const> activations, StateSlots states,
                   const StageLimits& limits, Arena& arena) {
  const std::size_t output_width = static_cast<std::size_t>(op.value_heads) * op.value_width;
  layer_ = {
      .conv = make_conv(op.conv, states, arena),
      .key_heads = op.key_heads,
      .key_width = op.key_width,
      .value_heads = op.value_heads,
      .value_width = op.value_width,
      .adjacent_values = op.adjacent_values,
      .l2_epsilon = op.l2_epsilon,
      .decay_rate = arena.constant(op.decay_rate),
      .time_bias = arena.constant(op.time_bias),
      .norm_weight = arena.constant(op.output_norm.weight),
      .norm_epsilon = op.output_norm.epsilon,
      .sigmoid_gates = op.sigmoid_gates,
      .arrivals = place_arrivals(op.key_heads, limits, arena),
  };
  layer_.conv.input = activations[op.input];
  layer_.conv.input_width = layer_.beta_column(op.value_heads);
  layer_.conv.output = activations[op.output];
  layer_.conv.output_width = output_width;
  layer_.conv.drafts = place_drafts(layer_.conv, limits, arena);
}

void DeltaNet::reserve(WorkspaceSize& size, const StageLimits& limits) const {
  if (layer_.usual()) {
    size.operand_bytes =
        std::max(size.operand_bytes, chunk_scratch_bytes(layer_, limits.rows, limits.segments));
  } else {
    size.operand_bytes = std::max(size.operand_bytes, max_decode_rows * layer_.conv.states.bytes());
  }
}

void DeltaNet::lower(const Lowering& lowering) const {
  lowering.add([this, link = lowering.link()](const Context& context) { enqueue(context, link); });
}

void DeltaNet::enqueue(const Context& context, const ChainLink& link) const {
  if (const SegmentList& list = context.batch.single_rows; list.count > 0) {
    if (layer_.usual()) {
      advance_single_rows(context.stream, layer_, list, link);
    } else {
      auto* spares = reinterpret_cast<float*>(context.workspace.operand);
      advance_token_by_token(context.stream, layer_, list,
                             context.batch.decodes && list.count > 1 ? spares : nullptr);
    }
  }
  advance_in_rounds(context, layer_.conv.states, [&](const SegmentList& list) {
    if (layer_.usual()) {
      advance_prompts(context.stream, context.settings.hardware, layer_, list,
                      context.workspace.operand);
    } else {
      advance_token_by_token(context.stream, layer_, list);
    }
  });
}

void Acceptor::add(const Convolution& op) {
  if (op.advances()) {
    convolutions_.push_back(op.layer());
    convolution_table_.most = std::max(convolution_table_.most, op.layer().channels);
  }
}

void Acceptor::add(const Scan& op) {
  const auto alike = std::ranges::find_if(
      scans_, [&](const Scans& scans) { return scans.layers.front().resembles(op.layer()); });
  (alike != scans_.end() ? *alike : scans_.emplace_back()).layers.push_back(op.layer());
}

void Acceptor::add(const DeltaNet& op) {
  (op.layer().usual() ? usual_ : unusual_).push_back(op.layer());
  usual_table_.most = std::max(usual_table_.most, op.layer().value_heads);
}

void Acceptor::place_tables(Arena& arena) {
  convolution_table_.layers = arena.constant(convolutions_);
  convolution_table_.count = static_cast<int>(convolutions_.size());
  usual_table_.layers = arena.constant(usual_);
  usual_table_.count = static_cast<int>(usual_.size());
  for (auto& [layers, table] : scans_) {
    table = {arena.constant(layers), static_cast<int>(layers.size())};
  }
}

bool Acceptor::enqueue(Stream& stream, const Segment& kept) const {
  const PackedSegment packed{kept.first_row, kept.rows, kept.position, kept.state};
  stream.fence();  // Kernels read their states before they await their inputs.
  if (!usual_.empty()) {
    accept_single_rows(stream, usual_table_, packed);
  }
  for (const auto& [layers, table] : scans_) {
    accept_scanned(stream, layers.front(), table, packed);
  }
  if (!convolutions_.empty()) {
    accept_convolved(stream, convolution_table_, packed);
  }
  for (const DeltaLayer& layer : unusual_) {
    accept_token_by_token(stream, layer, packed);
  }
  return !usual_.empty() || !scans_.empty() || !convolutions_.empty() || !unusual_.empty();
}

Norm::Norm(const NormOp& op, std::span<float* const> activations, Arena& arena)
    : layer_{.input = activations[op.input],
             .output = activations[op.output],
             .width = op.length(),
             .stretches = op.stretches,
             .weight = arena.constant(op.norm.weight),
             .bias = arena.constant(op.bias),
             .epsilon = op.norm.epsilon,
             .centered = op.centered,
             .accumulates = op.accumulates,
             .kept = op.kept} {}

}  // namespace kamerton::cuda
