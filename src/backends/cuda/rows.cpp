#include "backends/cuda/rows.h"

#include <algorithm>
#include <cmath>
#include <variant>
#include <vector>

namespace kamerton::cuda {
namespace {

/// The Mix op that last read `source` before the Spread op at `index`, if those rows have not
/// changed since, and no other Spread op has needed the workspace.
std::optional<int> find_mix(const Program& program, int index, ActivationId source, int streams) {
  while (--index >= 0) {
    const Op& op = program.ops[index];
    if (const auto* mix = std::get_if<MixOp>(&op);
        mix != nullptr && mix->input == source && mix->streams == streams) {
      return index;
    }
    if (std::holds_alternative<SpreadOp>(op) || std::holds_alternative<KeepOutputsOp>(op) ||
        std::ranges::count(traits_of(op).writes, source) > 0) {
      break;
    }
  }
  return std::nullopt;
}

}  // namespace

Hadamard::Hadamard(const HadamardOp& op, int width, std::span<float* const> activations,
                   Arena& arena) {
  std::vector<float> before(width, 1);
  std::vector<float> after(width, 1 / std::sqrt(static_cast<float>(op.block)));
  for (int column = 0; column < width; ++column) {
    const int source = op.sources.empty() ? column : op.sources[column];
    before[column] *= op.norm ? op.norm->weight[source] : 1;
    before[column] *= op.before.empty() ? 1 : op.before[column];
    after[column] *= op.after.empty() ? 1 : op.after[column];
  }
  layer_ = {.input = activations[op.input],
            .output = activations[op.output],
            .width = width,
            .block = op.block,
            .sources = arena.constant(op.sources),
            .before = arena.constant(before),
            .after = arena.constant(after),
            .normalized = op.norm.has_value(),
            .epsilon = op.norm ? op.norm->epsilon : 0};
}

void Hadamard::lower(const Lowering& lowering) const {
  lowering.add([this, rows = lowering.rows, link = lowering.link()](const Context& context) {
    transform_rows(context.stream, layer_, rows, link);
  });
}

Mix::Mix(const Program& program, int index, std::span<float* const> activations) : index_(index) {
  const auto& op = std::get<MixOp>(program.ops[index]);
  layer_ = {.input = activations[op.input],
            .gates = activations[op.gates],
            .output = activations[op.output],
            .width = program.activations[op.output].width,
            .streams = op.streams};
}

Spread::Spread(const Program& program, int index, std::span<float* const> activations,
               Arena& arena) {
  const auto& op = std::get<SpreadOp>(program.ops[index]);
  layer_ = {.input = activations[op.input],
            .output = activations[op.output],
            .width = program.activations[op.input].width,
            .streams = op.streams,
            .accumulates = op.accumulates};
  sums_ = {.width = layer_.width, .streams = op.streams};
  if (const auto* learned = std::get_if<LearnedShares>(&op.shares)) {
    layer_.shares = SpreadLayer::Shares::learned;
    sums_.input = activations[learned->source];
    sums_.weights = arena.constant(learned->weights);
    mix_ = find_mix(program, index, learned->source, op.streams);
  } else if (const auto* matched = std::get_if<MatchedShares>(&op.shares)) {
    layer_.shares = SpreadLayer::Shares::matched;
    sums_.input = activations[matched->queries];
    sums_.gates = activations[matched->keys];
  }
}

void Spread::reserve(WorkspaceSize& size, int most_rows) const {
  const std::size_t rows = most_rows;
  size.share_floats =
      std::max(size.share_floats, rows * layer_.streams * MixLayer::parts_of(layer_.width));
}

void Spread::lower(const Lowering& lowering) const {
  SpreadRows spread{layer_, lowering.rows, lowering.link()};
  if (layer_.shares != SpreadLayer::Shares::equal) {
    MixRows sums{sums_, lowering.rows, {.shared_hardware = spread.link.shared_hardware}, mix_};
    spread.layer.parts = sums.layer.parts = lowering.workspace.shares;
    lowering.add(sums);
  }
  lowering.add(spread);
}

}  // namespace kamerton::cuda
