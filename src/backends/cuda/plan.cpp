#include "backends/cuda/plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "backends/cuda/step_buffer.h"
#include "base/overloaded.h"

namespace kamerton::cuda {
namespace {

std::set<ActivationId> activations_of(const Program& program, std::span<const int> ops) {
  std::set<ActivationId> used;
  for (const int index : ops) {
    const Access access = access_of(program.ops[index]);
    used.insert(access.reads.begin(), access.reads.end());
    used.insert(access.writes.begin(), access.writes.end());
  }
  return used;
}

/// Whether a later op overwrites the activation before any reads it.
bool is_spent(const Program& program, int index, ActivationId id) {
  for (const Op& op : program.slice({index + 1, program.all().end})) {
    const auto [reads, writes] = access_of(op);
    if (std::ranges::count(reads, id) > 0) {
      return false;
    }
    if (std::ranges::count(writes, id) > 0) {
      return true;
    }
  }
  return false;
}

template <typename... Kinds>
bool is_any_of(const Plan::Entry& entry) {
  return (std::holds_alternative<Kinds>(entry.op) || ...);
}

/// While one kernel ends, the next already holds its first weights, and the one after that is about
/// to start. So each kernel carries on requesting weights from those of the op after next.
void plan_lookahead(std::span<Plan::Entry> entries, std::span<const std::size_t> first_weights,
                    const std::byte* weights, const Settings& settings) {
  const auto stride = [&](std::size_t index) {
    // Which experts will be read is not known yet.
    const bool known = !std::holds_alternative<Experts>(entries[index].op);
    const std::size_t bytes = known ? first_weights[index + 1] - first_weights[index] : 0;
    return bytes / Lookahead::stripes / 256 * 256;
  };
  const std::size_t distance = settings.overlap ? 2 : 1;
  std::size_t target = 0;
  std::size_t taken = 0;
  for (std::size_t index = 0; index < entries.size(); ++index) {
    const bool mixer = is_any_of<Attention, ShortConv, DeltaNet>(entries[index]);
    if (!mixer && !is_any_of<Linear, Experts, Norm>(entries[index])) {
      continue;
    }
    for (; target < entries.size() && (target < index + distance || taken == stride(target));
         ++target) {
      taken = 0;
    }
    if (target < entries.size() && target < index + distance + 2) {
      // A mixer leaves memory idle for longer.
      const std::size_t quota = mixer ? 2 * settings.lookahead_bytes : settings.lookahead_bytes;
      const std::size_t bytes = std::min(quota / Lookahead::stripes, stride(target) - taken);
      entries[index].lookahead = {weights + first_weights[target] + taken, stride(target),
                                  static_cast<int>(bytes)};
      taken += bytes;
    }
  }
}

Embed bind_embed(const EmbedOp& op, std::span<float* const> activations, Arena& arena) {
  float* output = activations[op.output];
  Embed embed{{arena.matrix(op.table), op.scale, arena.constant(op.bias), op.accumulates, output}};
  if (op.positions) {
    embed.positions = {.table = arena.matrix(*op.positions), .accumulates = true, .output = output};
  }
  return embed;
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
  };
  if (size.attention) {
    const std::size_t blocks = settings.split.blocks;
    workspace.split = {arena.scratch<float>(blocks * SplitScratch::block_floats),
                       arena.constant(std::vector<std::uint32_t>(blocks))};
  }
  return workspace;
}

}  // namespace

Plan::Plan(const Program& program, OpRange range, const StageOptions& options,
           const Settings& settings, Arena& arena, SelectResult* results)
    : activations(program.activations.size()) {
  const StageLimits& limits = options.limits;
  const auto width = [&](ActivationId id) { return program.activations[id].width; };
  check_cache_formats(program.slice(range), options.cache);
  for (const ActivationId id : activations_of(program, present_ops(range, options))) {
    const std::size_t rows = activation_rows(program.activations[id], limits);
    activations[id] = arena.scratch<float>(rows * width(id));
  }

  WorkspaceSize size;
  std::map<std::optional<int>, Attention> cache_owners;
  std::vector<std::size_t> first_weights;
  for (int index = range.begin; index < range.end; ++index) {
    const bool runs_on_outputs = program.runs_on_outputs(index);
    const int most_rows = runs_on_outputs ? limits.outputs : limits.rows;
    first_weights.push_back(arena.use().weights);
    const auto add = [&](auto op) { entries.push_back({std::move(op), runs_on_outputs}); };
    if (options.is_absent(index)) {
      add(std::monostate());
      continue;
    }
    if (options.is_streamed(index)) {
      arena.begin_streamed();
    }
    std::visit(
        Overloaded{
            [&](const EmbedOp& op) { add(bind_embed(op, activations, arena)); },
            [&](const LinearOp& op) {
              const Linear linear(op, activations, is_spent(program, index, op.input), arena);
              linear.reserve(size, settings, most_rows);
              add(linear);
            },
            [&](const AttentionOp& op) {
              const auto owner = cache_owners.find(op.shared_cache);
              const Attention attention(op, activations, options,
                                        owner != cache_owners.end() ? &owner->second : nullptr,
                                        arena);
              if (op.shared_cache) {
                cache_owners.emplace(op.shared_cache, attention);
              }
              attention.reserve(size, limits.rows);
              add(attention);
            },
            [&](const UnfoldOp& op) {
              add(Unfolding{activations[op.input], activations[op.output], width(op.input),
                            op.before, op.after});
            },
            [&](const NormOp& op) { add(Norm(op, activations, arena)); },
            [&](const ShortConvOp& op) {
              const ShortConv conv(op, activations, limits, arena);
              states.push_back(conv.states());
              add(conv);
            },
            [&](const DeltaNetOp& op) {
              const DeltaNet delta(op, activations, limits, arena);
              delta.reserve(size, limits);
              states.push_back(delta.states());
              add(delta);
            },
            [&](const RouteOp& op) {
              const Route route(op, activations, most_rows, arena);
              route.reserve(size, most_rows);
              add(route);
            },
            [&](const ExpertsOp& op) {
              const Experts experts(op, activations, width(op.route) / 2, arena);
              experts.reserve(size, most_rows);
              add(experts);
            },
            [&](const KeepOutputsOp& op) {
              KeepOutputs keep;
              for (const ActivationId id : op.activations) {
                keep.activations.push_back({activations[id], width(id)});
              }
              add(std::move(keep));
            },
            [&](const SelectOp& op) {
              const std::size_t summaries = std::size_t{select_chunks} * limits.outputs;
              add(Selector{activations[op.logits], width(op.logits),
                           arena.scratch<ChunkSummary>(summaries), results, op.soft_cap});
            },
        },
        program.ops[index]);
    entries.back().streamed = arena.end_streamed();
  }
  first_weights.push_back(arena.use().weights);
  if (arena.weights() != nullptr) {
    plan_lookahead(entries, first_weights, arena.weights(), settings);
  }
  workspace = lay_out(size, limits, settings, arena);
  step = arena.scratch(StepBuffer::bytes(limits, vocabulary()));
  portable_page = arena.scratch(portable_page_bytes(program, range, options));
}

const Selector* Plan::selector() const {
  return entries.empty() ? nullptr : std::get_if<Selector>(&entries.back().op);
}

void enqueue(const Plan::Entry& entry, const Context& context) {
  const Step& step = context.step;
  const int rows = entry.runs_on_outputs ? step.outputs : step.rows;
  if (rows == 0) {
    return;
  }
  if (!is_any_of<Linear, Attention, Norm>(entry)) {
    context.finish_deferred();
  }
  std::visit(Overloaded{
                 [](std::monostate) {},
                 [&](const Embed& op) {
                   embed(context.stream, op.tokens, step.tokens, rows);
                   if (op.positions) {
                     embed(context.stream, *op.positions, step.positions, rows);
                   }
                 },
                 [&](const Unfolding& op) { unfold_rows(context.stream, step, op); },
                 [&](const Linear& op) { op.enqueue(context, rows); },
                 [&](const Route& op) { op.enqueue(context, rows); },
                 [&](const Experts& op) { op.enqueue(context, rows); },
                 [&](const Attention& op) { op.enqueue(context); },
                 [&](const Norm& op) { op.enqueue(context, rows); },
                 [&](const ShortConv& op) { op.enqueue(context); },
                 [&](const DeltaNet& op) { op.enqueue(context); },
                 [&](const KeepOutputs& op) {
                   if (step.outputs == 0 || step.outputs == step.rows) {
                     return;
                   }
                   for (const auto& [values, width] : op.activations) {
                     keep_outputs(context.stream, step, values, width);
                   }
                 },
                 [&](const Selector& op) { select(context.stream, op, step); },
             },
             entry.op);
}

}  // namespace kamerton::cuda
