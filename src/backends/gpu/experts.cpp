// The ops of kernels/experts.cl: Route and Experts.

#include <algorithm>
#include <bit>
#include <optional>

#include "backends/gpu/expert_cache.h"
#include "backends/gpu/operation.h"
#include "backends/gpu/product.h"

namespace kamerton::gpu {
namespace {

Recipe recipe_for(std::int64_t experts, int groups = 1) {
  return {{"experts.cl"}, {{"EXPERTS", experts}, {"GROUPS", groups}}};
}

/// The shared expert's gate is one more row of the router.
LinearOp router_of(const RouteOp& op) {
  LinearOp linear{.norm = op.norm, .projections = {{op.router, op.bias}}};
  if (!op.shared_gate.empty()) {
    linear.projections.push_back({{.name = op.router.name,
                                   .shape = {op.router.columns(), 1},
                                   .bytes = std::as_bytes(std::span(op.shared_gate))}});
  }
  return linear;
}

/// What takes a row to an expert's hidden row.
LinearOp expansion_of(const ExpertsOp& op) {
  LinearOp linear{.norm = op.norm,
                  .epilogue = op.gated() ? Epilogue::gate : Epilogue::activate,
                  .nonlinearity = op.nonlinearity};
  if (op.gated()) {
    linear.projections.push_back({op.gate, op.gate_bias});
  }
  linear.projections.push_back({op.up, op.up_bias});
  return linear;
}

class Route final : public Operation {
 public:
  Route(const Workshop& shop, const RouteOp& op)
      : shape_{.experts = static_cast<int>(op.router.rows()),
               .used = op.used,
               .used_groups = op.groups.used,
               .summed = op.groups.summed,
               .softmax = flag(op.scores == RouteScores::softmax),
               .has_shared = flag(!op.shared_gate.empty()),
               .normalizes = flag(op.sum_epsilon.has_value()),
               .sum_epsilon = op.sum_epsilon.value_or(0),
               .scale = op.scale},
        router_(shop.resources, shop.matrices, router_of(op), shop.most_rows),
        choose_(
            shop.resources.kernel(recipe_for(shape_.experts, op.groups.count), "choose_experts")),
        input_(shop.resources.activation(op.input)),
        output_(shop.resources.activation(op.output)),
        choice_bias_(shop.resources.upload(op.choice_bias)),
        expert_scales_(shop.resources.upload(op.expert_scales)),
        logits_(shop.resources.scratch(Scratch::results,
                                       sizeof(float) * shop.most_rows * (shape_.experts + 1))) {}

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    router_.enqueue(queue, input_, logits_, rows, batch.host.phase);
    queue.launch(choose_, {rows}, logits_, choice_bias_, expert_scales_, output_, shape_);
  }

 private:
  RouteShape shape_;
  Products router_;
  Kernel choose_;
  const Buffer& input_;
  const Buffer& output_;
  const Buffer& choice_bias_;
  const Buffer& expert_scales_;
  const Buffer& logits_;
};

class Experts final : public Operation {
 public:
  Experts(const Workshop& shop, const ExpertsOp& op)
      : settings_(shop.resources.settings()),
        experts_(static_cast<int>(op.up.shape[2])),
        used_(shop.resources.width(op.route) / 2),
        width_(shop.resources.width(op.residual)),
        most_pairs_(shop.most_rows * used_),
        accumulates_(!op.output),
        expand_(shop.resources, shop.matrices, expansion_of(op), tokens_of(most_pairs_)),
        contract_(shop.resources, shop.matrices, {.projections = {{op.down, op.down_bias}}},
                  tokens_of(most_pairs_)),
        group_(shop.resources.kernel(recipe_for(experts_), "group_pairs")),
        mix_(shop.resources.kernel(recipe_for(experts_), "mix_experts")),
        residual_(shop.resources.activation(op.residual)),
        output_(shop.resources.activation(op.output.value_or(op.residual))),
        route_(shop.resources.activation(op.route)),
        shared_(op.shared ? shop.resources.activation(*op.shared) : none_),
        hidden_(for_each_pair(shop, Scratch::hidden, sizeof(float) * op.up.shape[1])),
        results_(for_each_pair(shop, Scratch::results, sizeof(float) * width_)),
        order_(for_each_pair(shop, Scratch::order, sizeof(int))),
        tiles_(for_each_pair(shop, Scratch::tiles, sizeof(Tile))) {
    expand_.reserve_inputs(shop.most_rows);
    contract_.reserve_inputs(most_pairs_);
    if (const std::optional<int> slots = shop.matrices.slots()) {
      cache_.emplace(shop.resources, experts_, *slots, most_pairs_);
    }
    if (op.clamped) {
      expand_.clamp(*op.clamped);
    }
  }

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    const int pairs = rows * used_;
    const int size = tile_size_for(tokens_of(pairs), batch.host.phase, settings_);
    // The host never learns the routes, so it launches enough tiles for any.
    Workload work{pairs, used_, size, std::min(pairs, pairs / size + experts_), &tiles_, &order_};
    if (size == 1) {
      work = {pairs, used_, size, pairs, &route_, nullptr, experts_, used_};
    } else {
      queue.launch(group_, {}, route_, order_, tiles_, used_, pairs,
                   std::countr_zero<unsigned>(size), work.tile_count);
      work.routed_to = used_;
    }
    if (cache_) {
      work.visit = cache_->place(queue, work, batch.host.phase);
    }
    expand_.enqueue(queue, residual_, hidden_, work);
    work.tokens_per_input = 1;
    contract_.enqueue(queue, hidden_, results_, work);
    queue.launch(mix_, {groups_for(width_), rows}, output_, route_, results_, shared_, width_,
                 used_, flag(accumulates_));
  }

 private:
  /// The tokens that an expert's tile should hold. The matrix kernel pays nothing for empty places,
  /// so it has room for an expert that is twice as busy as the mean.
  [[nodiscard]] int tokens_of(int pairs) const {
    const int spare = settings_.prompt_kernel == PromptKernel::matrices ? 2 : 1;
    return std::min({divide_up(spare * pairs, experts_), pairs / used_, int{tile_tokens}});
  }

  const Buffer& for_each_pair(const Workshop& shop, Scratch which, std::size_t bytes) const {
    return shop.resources.scratch(which, bytes * most_pairs_);
  }

  const Settings& settings_;
  int experts_;
  int used_;
  int width_;
  int most_pairs_;
  bool accumulates_;
  Products expand_;
  Products contract_;
  Kernel group_;
  Kernel mix_;
  Buffer none_;
  const Buffer& residual_;
  const Buffer& output_;
  const Buffer& route_;
  const Buffer& shared_;
  const Buffer& hidden_;
  const Buffer& results_;
  const Buffer& order_;
  const Buffer& tiles_;
  std::optional<ExpertCache> cache_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const RouteOp& op) {
  return std::make_unique<Route>(shop, op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const ExpertsOp& op) {
  return std::make_unique<Experts>(shop, op);
}

}  // namespace kamerton::gpu
