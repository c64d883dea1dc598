#include "backends/cuda/latent_attention.h"

#include <algorithm>
#include <numbers>
#include <vector>

#include "base/half.h"

namespace kamerton::cuda {
namespace {

HeadMatrices place_heads(const Tensor& tensor, Arena& arena) {
  HeadMatrices matrices{.rows = static_cast<int>(tensor.shape[1]),
                        .columns = static_cast<int>(tensor.columns())};
  const auto heads = static_cast<int>(tensor.shape[2]);
  matrices.data =
      arena.computed(matrices.place(heads, 0, 0) * sizeof(Half), [=, &tensor](std::byte* bytes) {
        auto* halves = reinterpret_cast<Half*>(bytes);
        std::vector<float> weights(matrices.columns);
        for (int row = 0; row < heads * matrices.rows; ++row) {
          tensor.decode_row(row, weights);
          for (int column = 0; column < matrices.columns; ++column) {
            halves[matrices.place(row / matrices.rows, row % matrices.rows, column)] =
                Half::from_float(weights[column]);
          }
        }
      });
  return matrices;
}

}  // namespace

LatentAttention::LatentAttention(const LatentAttentionOp& op, std::span<float* const> activations,
                                 const CacheMemory::Part& cache, Arena& arena) {
  std::vector<std::uint32_t> turns(op.rope.frequencies.size());
  std::ranges::transform(op.rope.frequencies, turns.begin(), to_turns);
  layer_ = {.latents = activations[op.latents],
            .heads = op.heads(),
            .rank = op.rank(),
            .rope_width = op.rope_width(),
            .norm_weight = arena.constant(op.norm.weight),
            .epsilon = op.norm.epsilon,
            .turns = arena.constant(turns),
            .pairing = op.rope.pairing,
            .magnitude = op.rope.magnitude,
            .scale = op.scale * std::numbers::log2e_v<float>,
            .growth = op.growth,
            .cache = cache.keys};
  if (!op.stores_only) {
    layer_.queries = activations[op.queries];
    layer_.output = activations[op.output];
    layer_.key_up = place_heads(op.key_up, arena);
    layer_.value_up = place_heads(op.value_up, arena);
  }
}

void LatentAttention::reserve(WorkspaceSize& size, const Settings& settings, int most_rows) const {
  if (layer_.heads == 0) {
    return;
  }
  // A decode batch splits each row as if it were alone. Any other has fewer blocks than that.
  const std::size_t heads = layer_.heads;
  const std::size_t partials = std::min(most_rows, max_decode_rows) * heads *
                               LatentSplit::count(settings.split.blocks, layer_.heads, 1);
  size.operand_bytes = std::max(size.operand_bytes, most_rows * heads * latent_row_bytes);
  size.raw_floats =
      std::max(size.raw_floats, partials * LatentSplit::partial_bytes / sizeof(float));
}

void LatentAttention::lower(const Lowering& lowering) const {
  lowering.add([this, link = lowering.link()](const Context& context) { enqueue(context, link); });
}

void LatentAttention::enqueue(const Context& context, const ChainLink& link) const {
  Stream& stream = context.stream;
  const DeviceBatch& batch = context.batch;
  std::byte* rows = context.workspace.operand;
  absorb_queries(stream, layer_, batch, rows, link);
  if (layer_.heads == 0) {
    return;
  }
  if (batch.single_rows.count > 0) {
    attend_latent_rows(stream, layer_, batch, context.settings.split.blocks, rows,
                       reinterpret_cast<std::byte*>(context.workspace.raw), link);
  }
  if (batch.prompts.count > 0) {
    const bool wgmma = context.settings.wgmma_attention && layer_.cache.format == WeightFormat::f16;
    (wgmma ? attend_latent_prompts_wgmma : attend_latent_prompts)(stream, layer_, batch, rows);
  }
  expand_values(stream, layer_, batch, rows, link);
}

}  // namespace kamerton::cuda
