#include "program/op_traits.h"

#include <algorithm>
#include <utility>

#include "base/overloaded.h"

namespace kamerton {
namespace {

/// An op that adds to its output reads that too.
std::vector<ActivationId> with_output(std::vector<ActivationId> reads, bool adds,
                                      ActivationId output) {
  if (adds) {
    reads.push_back(output);
  }
  return reads;
}

std::size_t history_floats(const ChannelConv& conv) {
  // Validation asks for an op's traits before it has checked the taps.
  return conv.taps > 0 ? conv.weights.size() - conv.channels() : 0;
}

void add_terms(const std::vector<LowRankTerm>& terms, OpTraits& traits) {
  for (const LowRankTerm& term : terms) {
    traits.terms.push_back(&term);
  }
}

OpTraits describe(const EmbedOp& op) {
  OpTraits traits{.reads = with_output({}, op.accumulates, op.output),
                  .writes = {op.output},
                  .tensors = {&op.table},
                  .tensor_use = TensorUse::lookup};
  add_terms(op.terms, traits);
  if (op.positions) {
    traits.tensors.push_back(&*op.positions);
    traits.positions = op.positions->rows();
  }
  return traits;
}

OpTraits describe(const NgramOp& op) {
  return {.writes = {op.output},
          .tensors = {&op.table},
          .tensor_use = TensorUse::unloaded,
          .state_floats = op.multipliers.empty() ? 0 : op.multipliers.size() - 1};
}

OpTraits describe(const UnfoldOp& op) {
  return {.reads = {op.input}, .writes = {op.output}, .whole_sequences = true};
}

OpTraits describe(const LinearOp& op) {
  OpTraits traits{.reads = with_output({op.input}, op.epilogue == Epilogue::add, op.output),
                  .writes = {op.output},
                  .tensor_use = TensorUse::product,
                  .row_wise = true};
  for (const Projection& projection : op.projections) {
    traits.tensors.push_back(&projection.weights);
    add_terms(projection.terms, traits);
  }
  if (op.factors) {
    traits.reads.push_back(op.factors->activation);
  }
  if (!op.projections.empty()) {
    traits.variant = format_info(op.projections.front().weights.format).name;
  }
  return traits;
}

std::string_view variant_of(const AttentionOp& op) {
  const auto causal = [&](const CausalMask& mask) {
    if (mask.media_both_ways) {
      return "with media";
    }
    if (op.cache.borrowed || !op.heads.sinks.empty()) {
      return op.cache.borrowed ? "borrowing" : "with sinks";
    }
    return mask.window > 0 ? "windowed" : op.heads.gated ? "gated" : "";
  };
  const auto bidirectional = [](const BidirectionalMask& mask) {
    return mask.reach > 0 ? "two-sided window" : "bidirectional";
  };
  // What only stores has no output, so its faults show in the op that reads them.
  return op.stores_only()
             ? "cross"
             : std::visit(Overloaded{causal, bidirectional, [](MemoryMask) { return "cross"; },
                                     [](BlockMask) { return "block"; },
                                     [](IndexedMask) { return "indexed"; }},
                          op.mask);
}

OpTraits describe(const AttentionOp& op) {
  return {.variant = variant_of(op),
          .reads = op.indexed() != nullptr ? std::vector{op.input, op.indexed()->spans}
                                           : std::vector{op.input},
          .writes = op.stores_only() ? std::vector<ActivationId>() : std::vector{op.output},
          .kv = KvShape{op.heads.kv, op.heads.width, op.window(), op.cache.shared},
          .work_per_score = std::int64_t{2} * op.heads.queries * op.heads.width,
          .whole_sequences = op.bidirectional(),
          .blocks = op.sees_block(),
          .reads_memory = op.cross(),
          .writes_memory = op.stores_only()};
}

OpTraits describe(const LatentAttentionOp& op) {
  OpTraits traits{.reads = {op.latents},
                  .kv = KvShape{.heads = 1,
                                .head_width = op.rank() + op.rope_width(),
                                .shared = op.shared_cache,
                                .has_values = false},
                  .writes_memory = op.stores_only};
  if (!op.stores_only) {
    traits.reads.push_back(op.queries);
    traits.writes = {op.output};
    traits.tensors = {&op.key_up, &op.value_up};
    traits.tensor_use = TensorUse::heads;
    // Validation asks for an op's traits before it has checked the shapes.
    const std::int64_t heads = op.key_up.shape.empty() ? 0 : op.key_up.shape.back();
    traits.work_per_score = heads * (2 * op.rank() + op.rope_width());
  }
  return traits;
}

OpTraits describe(const IndexOp& op) {
  return {.reads = {op.input},
          .writes = {op.output},
          .kv = KvShape{.heads = 1, .head_width = op.width(), .has_values = false},
          .work_per_score = std::int64_t{op.heads} * op.width() / std::max(op.span_tokens, 1)};
}

OpTraits describe(const NormOp& op) {
  return {.reads = with_output({op.input}, op.accumulates, op.output),
          .writes = {op.output},
          .row_wise = true};
}

OpTraits describe(const HadamardOp& op) {
  return {.reads = {op.input}, .writes = {op.output}, .row_wise = true};
}

OpTraits describe(const MixOp& op) {
  return {.reads = {op.input, op.gates}, .writes = {op.output}, .row_wise = true};
}

OpTraits describe(const SpreadOp& op) {
  std::vector<ActivationId> reads =
      std::visit(Overloaded{[](EqualShares) { return std::vector<ActivationId>(); },
                            [](const LearnedShares& shares) { return std::vector{shares.source}; },
                            [](MatchedShares shares) {
                              return std::vector{shares.keys, shares.queries};
                            }},
                 op.shares);
  reads.push_back(op.input);
  return {.reads = with_output(std::move(reads), op.accumulates, op.output),
          .writes = {op.output},
          .row_wise = true};
}

OpTraits describe(const RouteOp& op) {
  return {.reads = {op.input},
          .writes = {op.output},
          .tensors = {&op.router},
          .tensor_use = TensorUse::routing,
          .row_wise = true};
}

OpTraits describe(const ExpertsOp& op) {
  OpTraits traits{.reads = {op.residual, op.route},
                  .writes = {op.output.value_or(op.residual)},
                  .tensors = {&op.up, &op.down},
                  .tensor_use = TensorUse::experts,
                  .route = op.route,
                  .row_wise = true};
  if (op.gated()) {
    traits.tensors.insert(traits.tensors.begin(), &op.gate);
  }
  if (op.shared) {
    traits.reads.push_back(*op.shared);
  }
  return traits;
}

OpTraits describe(const ShortConvOp& op) {
  return {.variant = op.centered ? "centered" : "",
          .reads = {op.input},
          .writes = {op.output},
          .state_floats = history_floats(op.conv),
          .whole_sequences = op.centered};
}

OpTraits describe(const SiluConvOp& op) {
  return {.reads = with_output({op.input.activation}, op.accumulates, op.output),
          .writes = {op.output},
          .state_floats = history_floats(op.conv) * op.dilation};
}

OpTraits describe(const ScanOp& op) {
  std::vector<ActivationId> reads;
  for (const Columns& columns : {op.values, op.gates, op.steps, op.selections}) {
    if (std::ranges::count(reads, columns.activation) == 0) {
      reads.push_back(columns.activation);
    }
  }
  return {.variant = op.decays_by_head() ? "" : "by state",
          .reads = std::move(reads),
          .writes = {op.output},
          .state_floats = static_cast<std::size_t>(op.heads) * op.head_width * op.state_width};
}

OpTraits describe(const BlockConvOp& op) {
  return {.reads = with_output({op.input, op.corrections}, op.accumulates, op.output),
          .writes = {op.output},
          .blocks = true};
}

OpTraits describe(const DeltaNetOp& op) {
  const auto matrices = static_cast<std::size_t>(op.value_heads) * op.key_width * op.value_width;
  return {.reads = {op.input},
          .writes = {op.output},
          .state_floats = history_floats(op.conv) + matrices};
}

OpTraits describe(const CarryOp& op) {
  return {.reads = op.input ? std::vector{*op.input} : std::vector<ActivationId>(),
          .writes = {op.output},
          .state_floats = static_cast<std::size_t>(op.width),
          .shares_state = true};
}

OpTraits describe(const SpliceOp& op) {
  return {.reads = {op.source.activation, op.output}, .writes = {op.output}};
}

OpTraits describe(const GatherOp& op) {
  return {.reads = {op.taps, op.output},
          .writes = {op.output},
          .tensors = {&op.table},
          .tensor_use = TensorUse::lookup};
}

OpTraits describe(const FoldOp& op) {
  return {.reads = {op.input}, .writes = {op.output}};
}

OpTraits describe(const PointwiseOp& op) {
  // It may leave columns of its output as they were.
  return {.reads = with_output({op.input.activation}, op.output.first > 0, op.output.activation),
          .writes = {op.output.activation},
          .row_wise = true};
}

OpTraits describe(const SubsampleOp& op) {
  return {.reads = {op.input}, .writes = {op.output}, .row_wise = true};
}

OpTraits describe(const RelativeAttentionOp& op) {
  return {.reads = {op.input, op.behind, op.ahead}, .writes = {op.output}, .whole_sequences = true};
}

OpTraits describe(const GluConvOp& op) {
  return {.reads = {op.input}, .writes = {op.output}, .whole_sequences = true};
}

OpTraits describe(const KeepOutputsOp& op) {
  return {.reads = op.activations, .writes = op.activations};
}

OpTraits describe(const SelectOp& op) {
  return {.reads = {op.logits}};
}

}  // namespace

OpTraits traits_of(const Op& op) {
  return std::visit(
      []<typename Kind>(const Kind& own) {
        OpTraits traits = describe(own);
        traits.name = Kind::name;
        return traits;
      },
      op);
}

}  // namespace kamerton
