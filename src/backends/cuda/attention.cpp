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

std::vector<std::uint32_t> make_turns(const Heads& heads) {
  std::vector<std::uint32_t> turns(padded_head_width(heads.width));
  for (std::size_t pair = 0; pair < heads.rope.frequencies.size(); ++pair) {
    for (const std::size_t element : elements_of(heads.rope, pair)) {
      turns[element] = to_turns(heads.rope.frequencies[pair]);
    }
  }
  return turns;
}

std::vector<std::uint8_t> make_axes(const Heads& heads) {
  std::vector<std::uint8_t> axes(heads.rope.axes.empty() ? 0 : padded_head_width(heads.width));
  for (std::size_t pair = 0; pair < heads.rope.axes.size(); ++pair) {
    for (const std::size_t element : elements_of(heads.rope, pair)) {
      axes[element] = heads.rope.axes[pair];
    }
  }
  return axes;
}

HeadTransform make_transform(const Heads& heads, const std::optional<RmsNorm>& norm, float scale,
                             Arena& arena) {
  std::vector<float> own(padded_head_width(heads.width));
  std::vector<float> partner(own.size());
  for (int element = 0; element < heads.width; ++element) {
    own[element] = norm ? norm->weight[element] * scale : scale;
  }
  for (std::size_t pair = 0; pair < heads.rope.frequencies.size(); ++pair) {
    const auto [first, second] = elements_of(heads.rope, pair);
    own[first] *= heads.rope.magnitude;
    own[second] *= heads.rope.magnitude;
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

/// Up to this length, scoring all of a prompt's keys and hiding most is faster than gathering each
/// row's own, since rows then share what is read.
int most_marked_tokens(const AttentionLayer& layer, bool wgmma) {
  return std::min((wgmma ? 16 : 8) * layer.budget * layer.span_tokens, max_marked_tokens);
}

}  // namespace

AttentionLayer bind_heads(const Heads& heads, float query_scale, Arena& arena) {
  AttentionLayer layer{
      .heads = heads.queries,
      .kv_heads = heads.kv,
      .head_width = heads.width,
      .query = make_transform(heads, heads.query_norm, query_scale, arena),
      .key = make_transform(heads, heads.key_norm, 1, arena),
      .growth = heads.growth,
      .sinks = arena.constant(make_sinks(heads.sinks)),
      .turns = arena.constant(make_turns(heads)),
      .axes = arena.constant(make_axes(heads)),
      .pairing = heads.rope.pairing,
      .pairs = static_cast<int>(heads.rope.frequencies.size()),
      .rope_offset = heads.rope.offset,
      .gated = heads.gated,
      .head_gates = heads.head_gates,
  };
  layer.value = {layer.key.own, layer.key.partner, heads.value_epsilon.has_value(),
                 heads.value_epsilon.value_or(0)};
  return layer;
}

Attention::Attention(const AttentionOp& op, const Program& program,
                     std::span<float* const> activations, const CacheMemory::Part& cache,
                     Arena& arena)
    : layer_(bind_heads(op.heads, op.heads.scale * std::numbers::log2e_v<float>, arena)) {
  layer_.input = activations[op.input];
  layer_.input_width = static_cast<int>(op.input_width());
  layer_.output = op.stores_only() ? nullptr : activations[op.output];
  layer_.window = op.lookback() > 0 ? op.lookback() : std::numeric_limits<int>::max();
  layer_.ahead = op.reach() > 0       ? op.reach()
                 : op.bidirectional() ? std::numeric_limits<int>::max() / 2
                                      : 0;
  layer_.media_both_ways = op.sees_media_both_ways();
  layer_.block = op.sees_block();
  layer_.cross = op.cross();
  layer_.borrowed = op.cache.borrowed;
  if (const IndexedMask* mask = op.indexed()) {
    layer_.spans = activations[mask->spans];
    layer_.budget = program.activations[mask->spans].width;
    layer_.span_tokens = mask->span_tokens;
  }
  layer_.cache_group = cache.group;
  layer_.keys = cache.keys;
  layer_.values = cache.values;
}

void Attention::reserve(WorkspaceSize& size, int most_rows) const {
  size.operand_bytes =
      std::max(size.operand_bytes, query_bytes(most_rows, layer_.heads, layer_.head_width));
  const std::size_t pages = divide_up(most_marked_tokens(layer_, true), page_tokens);
  size.raw_floats = std::max(size.raw_floats, most_rows * pages * page_tokens / 32);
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
    const bool holds_places =
        settings.split.share_multiprocessor && batch.decodes && batch.rows == 1;
    prepare_prompts(stream, layer_, all, unfinished, workspace.operand,
                    holds_places ? &settings.hardware : nullptr);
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
    enqueue_prompts(context, batch);
  }
}

void Attention::enqueue_prompts(const Context& context, const DeviceBatch& batch) const {
  const bool wgmma = context.settings.wgmma_attention;
  AttentionLayer layer = layer_;
  if (const int tokens = context.buffer.longest(batch.prompts); layer.unchosen(tokens) > 0) {
    if (tokens > most_marked_tokens(layer, wgmma)) {
      attend_indexed_prompts(context.stream, layer, batch);
      return;
    }
    layer.seen = reinterpret_cast<std::uint16_t*>(context.workspace.raw);
    mark_seen_keys(context.stream, layer, batch, divide_up(tokens, page_tokens));
  }
  (wgmma ? attend_prompts_wgmma : attend_prompts)(context.stream, layer, batch,
                                                  context.workspace.operand);
}

}  // namespace kamerton::cuda
