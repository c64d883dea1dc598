#include "backends/cuda/rows.h"

#include <cmath>
#include <variant>
#include <vector>

namespace kamerton::cuda {

Hadamard bind_hadamard(const HadamardOp& op, int width, std::span<float* const> activations,
                       Arena& arena) {
  std::vector<float> before(width, 1);
  std::vector<float> after(width, 1 / std::sqrt(static_cast<float>(op.block)));
  for (int column = 0; column < width; ++column) {
    const int source = op.sources.empty() ? column : op.sources[column];
    before[column] *= op.norm ? op.norm->weight[source] : 1;
    before[column] *= op.before.empty() ? 1 : op.before[column];
    after[column] *= op.after.empty() ? 1 : op.after[column];
  }
  return {{.input = activations[op.input],
           .output = activations[op.output],
           .width = width,
           .block = op.block,
           .sources = arena.constant(op.sources),
           .before = arena.constant(before),
           .after = arena.constant(after),
           .normalized = op.norm.has_value(),
           .epsilon = op.norm ? op.norm->epsilon : 0}};
}

Mix bind_mix(const MixOp& op, int width, std::span<float* const> activations) {
  return {{.input = activations[op.input],
           .gates = activations[op.gates],
           .output = activations[op.output],
           .width = width,
           .streams = op.streams}};
}

Spread bind_spread(const SpreadOp& op, int width, std::span<float* const> activations,
                   Arena& arena) {
  SpreadLayer layer{.input = activations[op.input],
                    .output = activations[op.output],
                    .width = width,
                    .streams = op.streams,
                    .accumulates = op.accumulates};
  if (const auto* learned = std::get_if<LearnedShares>(&op.shares)) {
    layer.shares = SpreadLayer::Shares::learned;
    layer.source = activations[learned->source];
    layer.weights = arena.constant(learned->weights);
  } else if (const auto* matched = std::get_if<MatchedShares>(&op.shares)) {
    layer.shares = SpreadLayer::Shares::matched;
    layer.source = activations[matched->queries];
    layer.weights = activations[matched->keys];
  }
  return {layer};
}

}  // namespace kamerton::cuda
