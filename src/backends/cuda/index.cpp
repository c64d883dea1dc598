#include "backends/cuda/index.h"

#include <algorithm>

#include "backends/cuda/attention.h"

namespace kamerton::cuda {
namespace {

/// The most rows of a slab at the longest context. Their blocks fill a large card.
constexpr int slab_rows = 128;
static_assert(slab_rows >= max_decode_rows);

int pitch_for(int spans) {
  return IndexSlab{.most_spans = std::max(spans, 1)}.pitch();
}

}  // namespace

Index::Index(const IndexOp& op, std::span<float* const> activations, const CacheMemory::Part& cache,
             const StageLimits& limits, Arena& arena)
    : layer_{.heads = bind_heads({.queries = op.heads,
                                  .kv = 1,
                                  .width = op.width(),
                                  .query_norm = op.query_norm,
                                  .key_norm = op.key_norm,
                                  .rope = op.rope},
                                 1, arena),
             .span_tokens = op.span_tokens,
             .budget = op.budget,
             .output = activations[op.output]},
      most_spans_(round_up(limits.context, page_tokens) / op.span_tokens),
      score_floats_(std::min(limits.rows, slab_rows) * pitch_for(most_spans_)) {
  layer_.heads.input = activations[op.input];
  layer_.heads.input_width = (op.heads + 1) * op.width();
  layer_.heads.keys = cache.keys;
}

void Index::reserve(WorkspaceSize& size, int most_rows) const {
  size.operand_bytes = std::max(
      size.operand_bytes, query_bytes(most_rows, layer_.heads.heads, layer_.heads.head_width));
  size.raw_floats = std::max<std::size_t>(size.raw_floats, score_floats_);
}

void Index::lower(const Lowering& lowering) const {
  lowering.add([this, link = lowering.link()](const Context& context) {
    store_index_keys(context.stream, layer_, context.batch, context.workspace.operand, link);
    choose_for_single_rows(context, link);
    choose_for_prompts(context);
  });
}

/// These launches may be replayed, so they cannot depend on positions.
void Index::choose_for_single_rows(const Context& context, const ChainLink& link) const {
  const SegmentList& list = context.batch.single_rows;
  for (int first = 0; first < list.count; first += slab_rows) {
    choose(context,
           {.segments = list.segments + first,
            .count = std::min(slab_rows, list.count - first),
            .tokens = 1,
            .most_spans = most_spans_,
            .scores = context.workspace.raw},
           link);
  }
}

void Index::choose_for_prompts(const Context& context) const {
  const SegmentList& list = context.batch.prompts;
  if (list.count > 0 && context.buffer.longest(list) / layer_.span_tokens <= layer_.budget) {
    choose(context, {.segments = list.segments, .count = list.count, .tokens = list.most_rows});
    return;
  }
  for (int index = 0; index < list.count; ++index) {
    const PackedSegment& prompt = context.buffer.on_host(list)[index];
    const int spans = layer_.full_spans(prompt.position + prompt.rows - 1);
    const int tokens = score_floats_ / pitch_for(spans);
    for (int first = 0; first < prompt.rows; first += tokens) {
      choose(context, {.segments = list.segments + index,
                       .count = 1,
                       .first_token = first,
                       .tokens = std::min(tokens, prompt.rows - first),
                       .most_spans = spans,
                       .scores = context.workspace.raw});
    }
  }
}

void Index::choose(const Context& context, const IndexSlab& slab, const ChainLink& link) const {
  choose_spans(context.stream, context.settings.hardware, layer_, context.batch,
               context.workspace.operand, slab, link);
}

}  // namespace kamerton::cuda
