#include "backends/cuda/conformer.h"

#include <algorithm>
#include <iterator>

namespace kamerton::cuda {

Subsample::Subsample(const SubsampleOp& op, std::span<float* const> activations, Arena& arena)
    : layer_{.input = activations[op.input],
             .output = activations[op.output],
             .bins = op.bins,
             .channels = op.channels()} {
  const auto place = [&](const auto& part) {
    return SubsampleLayer::Weights{arena.constant(part.weights), arena.constant(part.bias)};
  };
  std::ranges::transform(op.filters, std::begin(layer_.filters), place);
  std::ranges::transform(op.mixers, std::begin(layer_.mixers), place);
}

void Subsample::lower(const Lowering& lowering) const {
  lowering.add([this, rows = lowering.rows](const Context& context) {
    subsample_rows(context.stream, layer_, rows);
  });
}

RelativeAttention::RelativeAttention(const RelativeAttentionOp& op,
                                     std::span<float* const> activations, Arena& arena)
    : layer_{.input = activations[op.input],
             .behind = activations[op.behind],
             .ahead = activations[op.ahead],
             .content_bias = arena.constant(op.content_bias),
             .distance_bias = arena.constant(op.distance_bias),
             .output = activations[op.output],
             .heads = op.heads,
             .width = op.width,
             .scale = op.scale} {}

void RelativeAttention::lower(const Lowering& lowering) const {
  lowering.add([this](const Context& context) {
    attend_by_distance(context.stream, context.batch, layer_);
  });
}

GluConv::GluConv(const GluConvOp& op, std::span<float* const> activations, Arena& arena)
    : layer_{.input = activations[op.input],
             .weights = arena.constant(op.weights),
             .bias = arena.constant(op.bias),
             .output = activations[op.output],
             .channels = static_cast<int>(op.bias.size()),
             .taps = op.taps} {}

void GluConv::lower(const Lowering& lowering) const {
  lowering.add(
      [this](const Context& context) { convolve_glu(context.stream, context.batch, layer_); });
}

}  // namespace kamerton::cuda
