#include "backends/cuda/plan.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "base/error.h"
#include "base/overloaded.h"

namespace kamerton::cuda {
namespace {

std::set<ActivationId> activations_of(const Program& program, std::span<const int> ops) {
  std::set<ActivationId> used;
  for (const int index : ops) {
    const OpTraits traits = traits_of(program.ops[index]);
    used.insert(traits.reads.begin(), traits.reads.end());
    used.insert(traits.writes.begin(), traits.writes.end());
  }
  return used;
}

/// Whether a later op overwrites the activation before any reads it.
bool is_spent(const Program& program, int index, ActivationId id) {
  for (const Op& op : program.slice({index + 1, program.all().end})) {
    const OpTraits traits = traits_of(op);
    if (std::ranges::count(traits.reads, id) > 0) {
      return false;
    }
    if (std::ranges::count(traits.writes, id) > 0) {
      return true;
    }
  }
  return false;
}

template <typename... Kinds>
bool is_any_of(const Plan::Entry& entry) {
  return entry.op && (std::holds_alternative<Kinds>(*entry.op) || ...);
}

const Experts* find_experts(const Plan::Entry& entry) {
  return entry.op ? std::get_if<Experts>(&*entry.op) : nullptr;
}

std::vector<const ExpertPool*> pools_to_prefetch(std::span<const Plan::Entry> part, int rows) {
  std::vector<const ExpertPool*> pools;
  for (const Plan::Entry& entry : part) {
    if (const Experts* experts = find_experts(entry);
        experts != nullptr && experts->prefetches(rows, entry.runs_on_outputs)) {
      pools.push_back(&experts->cache().value().pool());
    }
  }
  return pools;
}

/// As it ends, each kernel carries on requesting `quota` bytes of weights from those of the op that
/// lies `distance` ahead.
void plan_lookahead(std::span<Plan::Entry> entries, std::span<const std::size_t> first_weights,
                    const std::byte* weights, Lookahead Plan::Entry::*field, std::size_t distance,
                    std::size_t quota) {
  const auto stride = [&](std::size_t index) {
    // Which experts will be read is not known yet.
    const bool known = !is_any_of<Experts>(entries[index]);
    const std::size_t bytes = known ? first_weights[index + 1] - first_weights[index] : 0;
    return bytes / Lookahead::stripes / 256 * 256;
  };
  std::size_t target = 0;
  std::size_t taken = 0;
  for (std::size_t index = 0; index < entries.size(); ++index) {
    const bool mixer =
        is_any_of<Attention, LatentAttention, Convolution, Scan, DeltaNet>(entries[index]);
    if (!mixer && !is_any_of<Linear, Experts, Index, Hadamard, Mix, Spread>(entries[index])) {
      continue;
    }
    for (; target < entries.size() && (target < index + distance || taken == stride(target));
         ++target) {
      taken = 0;
    }
    if (target < entries.size() && target < index + distance + 2) {
      // A mixer leaves memory idle for longer.
      const std::size_t bytes =
          std::min((mixer ? 2 * quota : quota) / Lookahead::stripes, stride(target) - taken);
      entries[index].*field = {weights + first_weights[target] + taken, stride(target),
                               static_cast<int>(bytes)};
      taken += bytes;
    }
  }
}

Embed bind_embed(const EmbedOp& op, std::span<float* const> activations, Arena& arena) {
  float* output = activations[op.output];
  Embed embed{{arena.matrix(op.table), op.scale, arena.constant(op.bias), op.accumulates, output},
              std::nullopt,
              {op, arena}};
  if (op.positions) {
    embed.positions = {.table = arena.matrix(*op.positions), .accumulates = true, .output = output};
  }
  return embed;
}

BlockConv bind_block_conv(const BlockConvOp& op, const Program& program,
                          std::span<float* const> activations, Arena& arena) {
  return {
      {.input = activations[op.input],
       .weights = arena.constant(op.weights),
       .corrections = view_of({op.corrections, op.first_correction}, program, activations).first,
       .output = activations[op.output],
       .width = program.activations[op.input].width,
       .taps = op.taps,
       .group_width = op.group_width,
       .correction_pitch = program.activations[op.corrections].width,
       .accumulates = op.accumulates}};
}

Postbox lay_out_postbox(const WorkspaceSize& size, Arena& arena) {
  const auto pin = [&]<typename Value>(Value*& values, std::size_t count) {
    values = reinterpret_cast<Value*>(arena.pinned(count * sizeof(Value)));
  };
  Postbox postbox{.counts = arena.constant(std::vector<RequestCounts>(1)),
                  .arrivals = arena.constant(std::vector<std::uint32_t>(1))};
  pin(postbox.mailbox.header, 1);
  pin(postbox.mailbox.routes, size.host_route_floats);
  pin(postbox.mailbox.inputs, size.host_input_blocks);
  pin(postbox.mailbox.results, size.host_result_floats);
  return postbox;
}

Workspace lay_out(const WorkspaceSize& size, const StageLimits& limits, const Settings& settings,
                  Arena& arena) {
  Workspace workspace{
      .operand = arena.scratch(size.operand_bytes),
      .token_scales = arena.scratch<float>(std::max(limits.rows, size.operand_rows)),
      .raw = arena.scratch<float>(size.raw_floats),
      .sorted = arena.scratch<float>(size.sorted_floats),
      .order = arena.scratch<int>(size.order_integers),
      .splits = arena.scratch<float>(size.split_floats),
      .expanded = arena.scratch(size.expanded_bytes),
      .blas = size.blas ? arena.scratch(Blas::workspace_bytes) : nullptr,
      .shares = arena.scratch<float>(size.share_floats),
      .lows = arena.scratch<float>(size.low_floats),
      .addends = arena.scratch<float>(size.addend_floats),
      .mailboxes = {arena.scratch<float>(size.mailbox_floats), size.mailbox_floats},
  };
  if (size.host_result_floats > 0) {
    workspace.postbox = lay_out_postbox(size, arena);
  }
  if (size.attention) {
    const std::size_t rows =
        limits.drafts ? max_decode_rows : std::min(limits.segments, max_decode_rows);
    const std::size_t blocks = rows * settings.split.blocks;
    workspace.split = {arena.scratch<float>(blocks * SplitScratch::block_floats),
                       arena.constant(std::vector<std::uint32_t>(blocks))};
  }
  return workspace;
}

}  // namespace

Plan::Plan(const Program& program, OpRange range, const StageOptions& options,
           const Settings& settings, Arena& arena)
    : cache(program, stage_layout(program, range, options), options.limits, arena),
      activations(program.activations.size()) {
  KAMERTON_ASSERT(options.streamed.empty() || options.cached.empty());  // Both need the landings.
  const StageLimits& limits = options.limits;
  const auto width = [&](ActivationId id) { return program.activations[id].width; };
  for (const ActivationId id : activations_of(program, present_ops(range, options))) {
    const std::size_t rows = activation_rows(program.activations[id], limits);
    activations[id] = arena.scratch<float>(rows * width(id));
  }

  WorkspaceSize size;
  std::vector<std::size_t> first_weights;
  for (int index = range.begin; index < range.end; ++index) {
    const bool runs_on_outputs = program.runs_on_outputs(index);
    const int most_rows = runs_on_outputs ? limits.outputs : limits.rows;
    first_weights.push_back(arena.use().weights);
    const auto add = [&](std::optional<BoundOp> op) {
      entries.push_back({std::move(op), runs_on_outputs});
    };
    const auto states = [&] { return cache.part_of(index).states; };
    const auto add_recurrent = [&](const auto& op) {
      acceptor.add(op);
      add(op);
    };
    if (options.is_absent(index)) {
      add(std::nullopt);
      continue;
    }
    if (options.is_streamed(index)) {
      begin_streamed(program, index, arena);
    }
    std::visit(
        Overloaded{
            [&](const EmbedOp& op) {
              const Embed embed = bind_embed(op, activations, arena);
              embed.terms.reserve(size, most_rows);
              add(embed);
            },
            [&](const LinearOp& op) {
              Linear linear(op, program, activations, is_spent(program, index, op.input), arena);
              linear.reserve(size, settings, most_rows);
              add(linear);
            },
            [&](const AttentionOp& op) {
              const Attention attention(op, program, activations, cache.part_of(index), arena);
              attention.reserve(size, limits.rows);
              add(attention);
            },
            [&](const LatentAttentionOp& op) {
              const LatentAttention attention(op, activations, cache.part_of(index), arena);
              attention.reserve(size, settings, limits.rows);
              add(attention);
            },
            [&](const IndexOp& op) {
              const Index chooser(op, activations, cache.part_of(index), limits, arena);
              chooser.reserve(size, limits.rows);
              add(chooser);
            },
            [&](const UnfoldOp& op) {
              add(Unfold{{activations[op.input], activations[op.output], width(op.input), op.before,
                          op.after}});
            },
            [&](const NormOp& op) { add(Norm(op, activations, arena)); },
            [&](const HadamardOp& op) { add(Hadamard(op, width(op.input), activations, arena)); },
            [&](const MixOp& /*op*/) { add(Mix(program, index, activations)); },
            [&](const SpreadOp& /*op*/) {
              const Spread spread(program, index, activations, arena);
              spread.reserve(size, most_rows);
              add(spread);
            },
            [](const NgramOp& op) { throw UnsupportedError("{} runs only on the CPU", op.name); },
            [&](const ShortConvOp& op) {
              add_recurrent(Convolution(op, activations, states(), limits, arena));
            },
            [&](const SiluConvOp& op) {
              add_recurrent(Convolution(op, program, activations, states(), limits, arena));
            },
            [&](const ScanOp& op) {
              add_recurrent(Scan(op, program, activations, states(), limits, arena));
            },
            [&](const BlockConvOp& op) { add(bind_block_conv(op, program, activations, arena)); },
            [&](const CarryOp& op) {
              add_recurrent(Convolution(op, activations, states(), limits, arena));
            },
            [&](const DeltaNetOp& op) {
              const DeltaNet delta(op, activations, states(), limits, arena);
              delta.reserve(size, limits);
              add_recurrent(delta);
            },
            [&](const RouteOp& op) {
              const Route route(op, activations, most_rows, arena);
              route.reserve(size, most_rows);
              add(route);
            },
            [&](const ExpertsOp& op) {
              const Experts experts(
                  op, activations,
                  {program.used_experts(op.route), most_rows,
                   options.is_cached(index) ? std::optional(options.expert_slots) : std::nullopt},
                  settings, arena);
              experts.reserve(size, most_rows);
              add(experts);
            },
            [&](const SpliceOp& op) { add(Splice(op, program, activations)); },
            [&](const GatherOp& op) { add(Gather(op, program, activations, arena)); },
            [&](const FoldOp& op) { add(Fold(op, program, activations)); },
            [&](const PointwiseOp& op) { add(Pointwise(op, program, activations, arena)); },
            [&](const SubsampleOp& op) { add(Subsample(op, activations, arena)); },
            [&](const RelativeAttentionOp& op) { add(RelativeAttention(op, activations, arena)); },
            [&](const GluConvOp& op) { add(GluConv(op, activations, arena)); },
            [&](const KeepOutputsOp& op) {
              KeepOutputs keep;
              for (const ActivationId id : op.activations) {
                keep.activations.push_back({activations[id], width(id)});
              }
              add(std::move(keep));
            },
            [&](const SelectOp& op) {
              const std::size_t summaries = std::size_t{select_chunks} * limits.outputs;
              vocabulary = width(op.logits);
              add(Select{{.logits = activations[op.logits],
                          .vocabulary = vocabulary,
                          .summaries = arena.scratch<ChunkSummary>(summaries),
                          .soft_cap = op.soft_cap}});
            },
        },
        program.ops[index]);
    if (options.is_streamed(index)) {
      std::ranges::copy(arena.end_streamed(), std::back_inserter(streamed.back().placements));
      entries.back().group = static_cast<int>(streamed.size()) - 1;
    }
  }
  first_weights.push_back(arena.use().weights);
  if (arena.weights() != nullptr) {
    // With one row, the next kernel already holds its first weights. With more it has yet to start.
    plan_lookahead(entries, first_weights, arena.weights(), &Entry::lookahead,
                   settings.overlap ? 2 : 1, settings.lookahead_bytes);
    plan_lookahead(entries, first_weights, arena.weights(), &Entry::few_rows_lookahead, 1,
                   std::size_t{2} * settings.lookahead_bytes);
  }
  acceptor.place_tables(arena);
  workspace = lay_out(size, limits, settings, arena);
  workspace.expert_tally = arena.constant(std::vector<ExpertTally>(options.cached.empty() ? 0 : 1));
  batch = arena.scratch(BatchBuffer::bytes(limits, vocabulary));
}

void Plan::begin_streamed(const Program& program, int index, Arena& arena) {
  const auto layer_of = [&](int op) {
    return std::ranges::upper_bound(program.layers, op, {}, &OpRange::end);
  };
  const bool experts = std::holds_alternative<ExpertsOp>(program.ops[index]);
  if (streamed.empty() || experts || streamed.back().experts ||
      layer_of(streamed.back().first_op) != layer_of(index)) {
    streamed.push_back({.first_op = index, .experts = experts});
    arena.next_landing();
  }
  arena.begin_streamed();
}

const HostedExperts* Plan::hosted_experts() const {
  for (const Entry& entry : entries) {
    if (const Experts* experts = find_experts(entry);
        experts != nullptr && experts->hosted() != nullptr) {
      return experts->hosted();
    }
  }
  return nullptr;
}

bool Plan::needs_host(std::span<const Entry> part, const BatchShape& shape) {
  return std::ranges::any_of(part, [&](const Entry& entry) {
    const Experts* experts = find_experts(entry);
    return entry.group ||
           (experts != nullptr && experts->prefetches(shape.rows, entry.runs_on_outputs));
  });
}

void Plan::load_experts(int device) const {
  std::vector<const ExpertCache*> caches;
  std::vector<Placement> placements;
  for (const Entry& entry : entries) {
    if (const Experts* experts = find_experts(entry); experts != nullptr && experts->cache()) {
      caches.push_back(&*experts->cache());
      std::ranges::copy(caches.back()->placements(), std::back_inserter(placements));
    }
  }
  if (!caches.empty()) {
    Uploader uploader(device, placements);
    Stream stream;
    for (const ExpertCache* own : caches) {
      own->load(uploader, stream);
    }
  }
}

const Selector* Plan::selector(std::span<const Entry> part) {
  return !part.empty() && is_any_of<Select>(part.back())
             ? &std::get<Select>(part.back().op.value()).selector
             : nullptr;
}

std::vector<Pass> Plan::lower(std::span<const Entry> part, const BatchShape& shape,
                              const Settings& settings, Fusion fusion) const {
  std::vector<Pass> passes;
  const auto mark = [&] {
    if (fusion == Fusion::apart) {
      passes.emplace_back([](const Context& context) { context.mark(); });
    }
  };
  if (shape.adapted && (shape.rows == 1 || shape.outputs == 1)) {
    passes.emplace_back([](const Context& context) {
      context.stream.fill(std::as_writable_bytes(context.workspace.mailboxes), empty_mailbox_byte);
    });
  }
  if (auto pools = pools_to_prefetch(part, shape.rows); !pools.empty()) {
    passes.emplace_back([pools = std::move(pools), rows = shape.rows](const Context& context) {
      context.prefetcher->begin(context.stream, pools, rows);
    });
  }
  mark();
  for (const Entry& entry : part) {
    const bool looks_ahead = (shape.rows == 1 || shape.decodes) && fusion == Fusion::fused;
    const Lookahead lookahead = shape.rows == 1 ? entry.lookahead : entry.few_rows_lookahead;
    const Lowering lowering{settings,
                            workspace,
                            shape,
                            entry.runs_on_outputs ? shape.outputs : shape.rows,
                            entry.runs_on_outputs,
                            looks_ahead ? lookahead : Lookahead{},
                            passes};
    if (entry.op && lowering.rows > 0) {
      if (entry.group) {
        // Smaller batches stream the dense matrices alone, so experts may never be asked for.
        const int next = *entry.group + 1;
        const bool sends_next = next < std::ssize(streamed) &&
                                (!streamed[next].experts ||
                                 std::ranges::count(part, std::optional(next), &Entry::group) > 0);
        lowering.add([group = *entry.group, sends_next](const Context& context) {
          context.streamer->acquire(context.stream, group, sends_next);
        });
      }
      std::visit([&](const auto& op) { op.lower(lowering); }, *entry.op);
    }
    mark();
  }
  return fuse(std::move(passes), shape);
}

void Embed::lower(const Lowering& lowering) const {
  lowering.add([this](const Context& context) {
    embed(context.stream, tokens, context.batch.tokens, context.batch.rows);
    if (positions) {
      embed(context.stream, *positions, context.batch.positions, context.batch.rows);
    }
  });
  if (lowering.shape.adapted) {
    terms.lower(lowering, tokens);
  }
}

void Unfold::lower(const Lowering& lowering) const {
  lowering.add(
      [this](const Context& context) { unfold_rows(context.stream, context.batch, unfolding); });
}

void BlockConv::lower(const Lowering& lowering) const {
  lowering.add(
      [this](const Context& context) { convolve_blocks(context.stream, context.batch, layer); });
}

void KeepOutputs::lower(const Lowering& lowering) const {
  if (lowering.shape.outputs == 0 || lowering.shape.outputs == lowering.shape.rows) {
    return;
  }
  lowering.add([this](const Context& context) {
    for (const auto& [values, width] : activations) {
      keep_outputs(context.stream, context.batch, values, width);
    }
  });
}

void Select::lower(const Lowering& lowering) const {
  lowering.add([this](const Context& context) {
    Selector own = selector;
    own.results = context.results;
    select(context.stream, own, context.batch);
  });
}

}  // namespace kamerton::cuda
