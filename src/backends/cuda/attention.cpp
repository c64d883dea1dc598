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
                     const StageOptions& options, const Attention* owner, Arena& arena)
    : owns_cache_(owner == nullptr) {
  if (op.head_width > max_head_width || op.head_width % 2 != 0) {
    throw UnsupportedError(
        "CUDA needs attention heads of an even width up to {}, not {}; use -dev CPU",
        max_head_width, op.head_width);
  }
  layer_ = {
      .input = activations[op.input],
      .output = op.role == AttentionRole::store ? nullptr : activations[op.output],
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
      .cross = op.role == AttentionRole::cross,
      .keys = owner != nullptr ? owner->layer_.keys
                               : make_cache(op, options.cache.keys, options.limits.pages, arena),
      .values = owner != nullptr
                    ? owner->layer_.values
                    : make_cache(op, options.cache.values, options.limits.pages, arena),
  };
}

void Attention::reserve(WorkspaceSize& size, int most_rows) const {
  size.operand_bytes =
      std::max(size.operand_bytes, query_bytes(most_rows, layer_.heads, layer_.head_width));
  size.attention = true;
}

UnfinishedInput Attention::take_input(const Context& context) const {
  const std::optional<DeferredSums>& sums = context.deferred.sums;
  const int first_role = layer_.heads == 0 ? key_role : query_role;
  const int roles = (layer_.cross ? query_role : value_role) + 1 - first_role;
  bool suits = sums && !context.deferred.norm && sums->raw.values == layer_.input &&
               sums->product.epilogue == Epilogue::store && sums->product.part_count == roles &&
               layer_.pairs == 0 && !layer_.gated && context.step.single_rows.count == 0;
  UnfinishedInput input;
  for (int index = 0; suits && index < roles; ++index) {
    const Part& part = sums->product.parts[index];
    const int heads = first_role + index == query_role ? layer_.heads : layer_.kv_heads;
    suits = part.matrix.rows == heads * layer_.head_width;
    input.biases[first_role + index] = part.bias;
  }
  if (!suits) {
    context.finish_deferred();
    return {};
  }
  input.token_scales = sums->token_scales;
  context.deferred.sums.reset();
  return input;
}

void Attention::enqueue(const Context& context) const {
  const UnfinishedInput unfinished = take_input(context);
  const auto& [stream, settings, workspace, blas, whole, lookahead, deferred, rounds] = context;
  Step step = whole;
  if (layer_.heads == 0) {
    // The prompts follow the single rows in memory, and one kernel stores both.
    step.prompts = {step.single_rows.sequences, step.single_rows.count + step.prompts.count,
                    std::max(step.single_rows.most_rows, step.prompts.most_rows)};
    prepare_prompts(stream, layer_, step, unfinished, nullptr);
    // Later kernels read the cache before they await their inputs.
    stream.fence();
    return;
  }
  if (layer_.cross) {
    const bool decodes = step.prompts.count == 0;
    step.single_rows = decodes ? step.memories : SequenceList();
    step.prompts = decodes ? SequenceList() : step.memories;
  }
  if (step.single_rows.count > 0) {
    attend_single_rows(stream, settings.hardware, settings.split, layer_, step, workspace.split,
                       lookahead);
  }
  if (step.prompts.count > 0) {
    prepare_prompts(stream, layer_, step, unfinished, workspace.operand);
    const bool wgmma = settings.wgmma_attention && suits_wgmma(layer_);
    (wgmma ? attend_prompts_wgmma : attend_prompts)(stream, layer_, step, workspace.operand);
  }
}

}  // namespace kamerton::cuda
