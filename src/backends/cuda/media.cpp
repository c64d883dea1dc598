#include "backends/cuda/media.h"

#include <algorithm>

#include "backends/cuda/mixers.h"

namespace kamerton::cuda {

Splice::Splice(const SpliceOp& op, const Program& program, std::span<float* const> activations)
    : layer_{.source = view_of(op.source, program, activations).first,
             .source_width = program.activations[op.source.activation].width,
             .output = activations[op.output],
             .width = program.activations[op.output].width,
             .accumulates = op.accumulates} {}

void Splice::lower(const Lowering& lowering) const {
  if (lowering.shape.has_media) {
    lowering.add([this](const Context& context) {
      splice_rows(context.stream, layer_, context.batch.media_rows, context.batch.rows);
    });
  }
}

Gather::Gather(const GatherOp& op, const Program& program, std::span<float* const> activations,
               Arena& arena)
    : layer_{.taps = activations[op.taps],
             .tap_count = program.activations[op.taps].width / 2,
             .table = reinterpret_cast<const float*>(arena.computed(
                 op.table.bytes.size(),
                 [bytes = op.table.bytes](std::byte* zeros) { std::ranges::copy(bytes, zeros); })),
             .entries = static_cast<int>(op.table.rows()),
             .output = activations[op.output],
             .width = program.activations[op.output].width} {}

void Gather::lower(const Lowering& lowering) const {
  lowering.add([this, rows = lowering.rows](const Context& context) {
    gather_rows(context.stream, layer_, rows);
  });
}

Fold::Fold(const FoldOp& op, const Program& program, std::span<float* const> activations)
    : layer_{.input = activations[op.input],
             .output = activations[op.output],
             .width = program.activations[op.output].width,
             .averaged = op.averages ? op.rows : 1},
      rows_(op.rows) {}

void Fold::lower(const Lowering& lowering) const {
  if (const int outputs = std::min(lowering.rows / rows_, lowering.shape.outputs); outputs > 0) {
    lowering.add(
        [this, outputs](const Context& context) { fold_rows(context.stream, layer_, outputs); });
  }
}

Pointwise::Pointwise(const PointwiseOp& op, const Program& program,
                     std::span<float* const> activations, Arena& arena)
    : layer_{.input = view_of(op.input, program, activations).first,
             .input_pitch = program.activations[op.input.activation].width,
             .output = view_of(op.output, program, activations).first,
             .output_pitch = program.activations[op.output.activation].width,
             .width = op.output_width(),
             .scales = arena.constant(op.scales),
             .bias = arena.constant(op.bias),
             .low = arena.constant(op.low),
             .high = arena.constant(op.high),
             .gated = op.gate.has_value(),
             .gate = op.gate.value_or(Nonlinearity::silu)} {}

void Pointwise::lower(const Lowering& lowering) const {
  lowering.add([this, rows = lowering.rows](const Context& context) {
    map_rows(context.stream, layer_, rows);
  });
}

}  // namespace kamerton::cuda
