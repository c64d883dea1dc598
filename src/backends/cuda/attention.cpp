#include "backends/cuda/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/error.h"

namespace kamerton::cuda {
namespace {

/// The two elements of a rotated pair.
std::array<std::size_t, 2> elements_of(const Rope& rope, std::size_t pair) {
  return rope.pairing == RopePairing::adjacent ? std::array{2 * pair, 2 * pair + 1}
                                               : std::array{pair, pair + rope.frequencies.size()};
}

std::vector<std::uint32_t> make_turns(const AttentionOp& op) {
  std::vector<std::uint32_t> turns(padded_head_width(op.head_width));
  for (std::size_t pair = 0; pair < op.rope.frequencies.size(); ++pair) {
    const double rate = op.rope.frequencies[pair] / (2 * std::numbers::pi);
    for (const std::size_t element : elements_of(op.rope, pair)) {
      turns[element] = static_cast<std::uint32_t>(std::llround(std::ldexp(rate, 32)));
    }
  }
  return turns;
}

HeadTransform make_transform(const AttentionOp& op, const std::optional<RmsNorm>& norm, float scale,
                             Arena& arena) {
  std::vector<float> own(padded_head_width(op.head_width));
  std::vector<float> partner(own.size());
  for (int element = 0; element < op.head_width; ++element) {
    own[element] = norm ? norm->weight[element] * scale : scale;
  }
  for (std::size_t pair = 0; pair < op.rope.frequencies.size(); ++pair) {
    const auto [first, second] = elements_of(op.rope, pair);
    own[first] *= op.rope.magnitude;
    own[second] *= op.rope.magnitude;
    partner[first] = -own[second];
    partner[second] = own[first];
  }
  return {arena.constant(own), arena.constant(partner), norm.has_value(), norm ? norm->epsilon : 0};
}

Cache make_cache(const AttentionOp& op, WeightFormat format, int pages, Arena& arena) {
  const auto sheet_bytes =
      page_tokens * static_cast<int>(packed_bytes(format, padded_head_width(op.head_width)));
  const int page_bytes = sheet_bytes * op.kv_heads;
  return {arena.cache(static_cast<std::size_t>(pages) * page_bytes), format, sheet_bytes,
          page_bytes};
}

}  // namespace

Attention::Attention(const AttentionOp& op, std::span<float* const> activations,
                     const StageOptions& options, Arena& arena) {
  if (op.head_width > max_head_width || op.head_width % 2 != 0) {
    throw UnsupportedError(
        "CUDA needs attention heads of an even width up to {}, not {}; use -dev CPU",
        max_head_width, op.head_width);
  }
  layer_ = {
      .input = activations[op.input],
      .output = activations[op.output],
      .heads = op.heads,
      .kv_heads = op.kv_heads,
      .head_width = op.head_width,
      .query = make_transform(op, op.query_norm, op.scale * std::numbers::log2e_v<float>, arena),
      .key = make_transform(op, op.key_norm, 1, arena),
      .turns = arena.constant(make_turns(op)),
      .pairing = op.rope.pairing,
      .pairs = static_cast<int>(op.rope.frequencies.size()),
      .window = op.window > 0 ? op.window : std::numeric_limits<int>::max(),
      .bidirectional = op.bidirectional,
      .gated = op.gated,
      .keys = make_cache(op, options.cache.keys, options.limits.pages, arena),
      .values = make_cache(op, options.cache.values, options.limits.pages, arena),
  };
}

void Attention::reserve(WorkspaceSize& size, int most_rows) const {
  size.operand_bytes =
      std::max(size.operand_bytes, query_bytes(most_rows, layer_.heads, layer_.head_width));
  size.attention = true;
}

void Attention::enqueue(const Context& context) const {
  const auto& [stream, settings, workspace, blas, step, lookahead, deferred] = context;
  if (step.single_rows.count > 0) {
    attend_single_rows(stream, settings.hardware, settings.split, layer_, step, workspace.split,
                       lookahead);
  }
  if (step.prompts.count > 0) {
    prepare_prompts(stream, layer_, step, workspace.operand);
    const bool wgmma = settings.wgmma_attention && suits_wgmma(layer_);
    (wgmma ? attend_prompts_wgmma : attend_prompts)(stream, layer_, step, workspace.operand);
  }
}

}  // namespace kamerton::cuda
