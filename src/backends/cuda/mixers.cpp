#include "backends/cuda/mixers.h"

#include <algorithm>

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

float* place_drafts(const ConvLayer& layer, const StageLimits& limits, Arena& arena) {
  return arena.scratch<float>(limits.drafts ? max_decode_rows * layer.input_width : 0);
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

void Convolution::lower(const Lowering& lowering) const {
  lowering.add([this, link = lowering.link()](const Context& context) {
    const auto advance = [&](const SegmentList& list) {
      convolve(context.stream, layer_, kind_, list, link);
    };
    if (context.batch.single_rows.count > 0) {
      advance(context.batch.single_rows);
    }
    advance_in_rounds(context, layer_.states, advance);
  });
}

DeltaNet::DeltaNet(const DeltaNetOp& op, std::span<float* const> activations, StateSlots states,
                   const StageLimits& limits, Arena& arena) {
  const std::size_t output_width = static_cast<std::size_t>(op.value_heads) * op.value_width;
  const std::size_t arrivals =
      static_cast<std::size_t>(std::max(limits.segments, max_decode_rows)) * op.key_heads;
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
      .arrivals = arena.constant(std::vector<std::uint32_t>(arrivals)),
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

void Acceptor::add(const DeltaNet& op) {
  (op.layer().usual() ? usual_ : unusual_).push_back(op.layer());
  usual_table_.most = std::max(usual_table_.most, op.layer().value_heads);
}

void Acceptor::place_tables(Arena& arena) {
  convolution_table_.layers = arena.constant(convolutions_);
  convolution_table_.count = static_cast<int>(convolutions_.size());
  usual_table_.layers = arena.constant(usual_);
  usual_table_.count = static_cast<int>(usual_.size());
}

bool Acceptor::enqueue(Stream& stream, const Segment& kept) const {
  const PackedSegment packed{kept.first_row, kept.rows, kept.position, kept.state};
  stream.fence();  // The delta rule reads its state before it awaits its inputs.
  if (!usual_.empty()) {
    accept_single_rows(stream, usual_table_, packed);
  }
  if (!convolutions_.empty()) {
    accept_convolved(stream, convolution_table_, packed);
  }
  for (const DeltaLayer& layer : unusual_) {
    accept_token_by_token(stream, layer, packed);
  }
  return !usual_.empty() || !convolutions_.empty() || !unusual_.empty();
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
