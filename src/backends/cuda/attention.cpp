#include "backends/cuda/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace kamerton::cuda {
namespace {

/// The two elements of a rotated pair.
std::array<std::size_t, 2> elements_of(const Rope& rope, std::size_t pair) {
  return rope.pairing == RopePairing::adjacent ? std::array{2 * pair, 2 * pair + 1}
                                               : std::array{pair, pair + rope.frequencies.size()};
}

std::vector<std::uint32_t> make_turns(const AttentionOp& op) {
  std::vector<std::uint32_t> turns(padded_head_width(op.heads.width));
  for (std::size_t pair = 0; pair < op.heads.rope.frequencies.size(); ++pair) {
    const double rate = op.heads.rope.frequencies[pair] / (2 * std::numbers::pi);
    for (const std::size_t element : elements_of(op.heads.rope, pair)) {
      turns[element] = static_cast<std::uint32_t>(std::llround(std::ldexp(rate, 32)));
    }
  }
  return turns;
}

HeadTransform make_transform(const AttentionOp& op, const std::optional<RmsNorm>& norm, float scale,
                             Arena& arena) {
  std::vector<float> own(padded_head_width(op.heads.width));
  std::vector<float> partner(own.size());
  for (int element = 0; element < op.heads.width; ++element) {
    own[element] = norm ? norm->weight[element] * scale : scale;
  }
  for (std::size_t pair = 0; pair < op.heads.rope.frequencies.size(); ++pair) {
    const auto [first, second] = elements_of(op.heads.rope, pair);
    own[first] *= op.heads.rope.magnitude;
    own[second] *= op.heads.rope.magnitude;
    partner[first] = -own[second];
    partner[second] = own[first];
  }
  return {arena.constant(own), arena.constant(partner), norm.has_value(), norm ? norm->epsilon : 0};
}

std::vector<float> make_sinks(std::vector<float> sinks) {
  for (float& sink : sinks) {
    sink *= std::numbers::log2e_v<float>;
  }
  return sinks;
}

}  // namespace

Attention::Attention(const AttentionOp& op, std::span<float* const> activations,
                     const CacheMemory::Part& cache, Arena& arena) {
  layer_ = {
      .input = activations[op.input],
      .input_width = static_cast<int>(op.input_width()),
      .output = op.stores_only() ? nullptr : activations[op.output],
      .heads = op.heads.queries,
      .kv_heads = op.heads.kv,
      .head_width = op.heads.width,
      .query = make_transform(op, op.heads.query_norm,
                              op.heads.scale * std::numbers::log2e_v<float>, arena),
      .key = make_transform(op, op.heads.key_norm, 1, arena),
      .growth = op.heads.growth,
      .sinks = arena.constant(make_sinks(op.heads.sinks)),
      .turns = arena.constant(make_turns(op)),
      .pairing = op.heads.rope.pairing,
      .pairs = static_cast<int>(op.heads.rope.frequencies.size()),
      .rope_offset = op.heads.rope.offset,
      .window = op.lookback() > 0 ? op.lookback() : std::numeric_limits<int>::max(),
      .ahead = op.reach() > 0       ? op.reach()
               : op.bidirectional() ? std::numeric_limits<int>::max() / 2
                                    : 0,
      .block = op.sees_block(),
      .gated = op.heads.gated,
      .head_gates = op.heads.head_gates,
      .cross = op.cross(),
      .borrowed = op.cache.borrowed,
      .cache_group = cache.group,
      .keys = cache.keys,
      .values = cache.values,
  };
  layer_.value = {layer_.key.own, layer_.key.partner, op.heads.value_epsilon.has_value(),
                  op.heads.value_epsilon.value_or(0)};
}

void Attention::reserve(WorkspaceSize& size, int most_rows) const {
  size.operand_bytes =
      std::max(size.operand_bytes, query_bytes(most_rows, layer_.heads, layer_.head_width));
  size.attention = true;
}

void Attention::enqueue(const Context& context, const UnfinishedInput& unfinished,
                        Lookahead lookahead) const {
  Stream& stream = context.stream;
  const Settings& settings = context.settings;
  const Workspace& workspace = context.workspace;
  DeviceBatch batch = context.batch;
  const bool stores_first = layer_.heads == 0 || (layer_.stores_keys() && !layer_.has_new_token());
  if (stores_first) {
    // The prompts follow the single rows in memory, and one kernel stores both.
    DeviceBatch all = batch;
    all.prompts = {batch.single_rows.segments, batch.single_rows.count + batch.prompts.count,
                   std::max(batch.single_rows.most_rows, batch.prompts.most_rows)};
    prepare_prompts(stream, layer_, all, unfinished, workspace.operand);
    if (layer_.heads == 0 || !layer_.awaits_keys()) {
      stream.fence();  // Later kernels read the cache before they await their inputs.
    }
  }
  if (layer_.heads == 0) {
    return;
  }
  if (layer_.cross) {
    const bool decodes = batch.prompts.count == 0;
    batch.single_rows = decodes ? batch.memories : SegmentList();
    batch.prompts = decodes ? SegmentList() : batch.memories;
  }
  if (batch.single_rows.count > 0) {
    attend_single_rows(stream, settings.hardware, settings.split, layer_, batch, workspace.split,
                       lookahead);
  }
  if (batch.prompts.count > 0) {
    if (!stores_first) {
      prepare_prompts(stream, layer_, batch, unfinished, workspace.operand);
    }
    (settings.wgmma_attention ? attend_prompts_wgmma : attend_prompts)(stream, layer_, batch,
                                                                       workspace.operand);
  }
}

}  // namespace kamerton::cuda
