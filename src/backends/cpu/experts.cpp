#include "backends/cpu/experts.h"

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <utility>

#include "backends/cpu/stack.h"
#include "base/error.h"

namespace kamerton::cpu {
namespace {

/// How many columns of a row one task adds to the residual, when there are few rows.
constexpr int merge_columns = 512;

/// Consecutive groups.
using Groups = std::span<const Group>;

/// A *slot* is one choice of one row. Slots are sorted by expert, so each chosen expert is read
/// once and the others not at all. The rounds are: prepare the inputs; gate and up; prepare the
/// hidden rows; down; and add each row's results, in the order of its choices.
///
/// With a cache, the three middle rounds take the experts in waves: first those that it holds,
/// while the system reads the others, and then as many of those at a time as it has room for.
class ExpertsOperation final : public Operation {
 public:
  ExpertsOperation(const ExpertsOp& op, int used, int max_rows, const Settings& settings,
                   PackedWeights& weights, ExpertSlots* cache)
      : op_(op),
        settings_(settings),
        cache_(cache),
        used_(used),
        up_(op.up, op.up_bias, settings, weights, cache),
        down_(op.down, op.down_bias, settings, weights, cache),
        ends_(op.up.shape[2]) {
    const std::size_t slots = static_cast<std::size_t>(max_rows) * used;
    const std::size_t groups = std::min(slots, ends_.size() + slots / settings.task_tokens);
    const std::size_t inputs =
        slots + token_padding * std::min(groups, slots / settings.large_tokens);
    groups_.reserve(groups);
    chosen_.reserve(ends_.size());
    missing_.reserve(ends_.size());
    slot_of_choice_ = shared().add<int>(slots);
    group_of_slot_ = shared().add<int>(slots);
    inputs_ = shared().add<std::byte>(inputs * std::max(up_.input_bytes(), down_.input_bytes()));
    if (op.gated()) {
      const Stack& gate = gate_.emplace(op.gate, op.gate_bias, settings, weights, cache);
      gate_inputs_ =
          shares_input() ? inputs_ : shared().add<std::byte>(inputs * gate.input_bytes());
    }
    results_ = shared().add<float>(slots * std::max(up_.rows(), down_.rows()));
    // A later wave needs the first inputs, and an earlier one has left its results.
    down_inputs_ =
        cache == nullptr ? inputs_ : shared().add<std::byte>(inputs * down_.input_bytes());
    hidden_ = cache == nullptr ? results_ : shared().add<float>(slots * up_.rows());
    normalized_ = per_thread().add<float>(down_.rows());
    kernel_scratch_ = per_thread().add<std::byte>(product_scratch_bytes);
    const std::size_t tokens = std::min<std::size_t>(slots, settings.task_tokens);
    for (ScratchArray<float>& sums : sums_) {
      sums = per_thread().add<float>(Stack::sum_floats(tokens));
    }
  }

  void run(const Context& context) override {
    sort_choices(context);
    context.for_each(context.rows,
                     [&](int row, std::byte* scratch) { prepare_row(context, row, scratch); });
    const Rows results{results_.in(context.shared_scratch), down_.rows()};
    Groups rest = groups_;
    const auto run_wave = [&](std::span<const int> experts) {
      const auto end = std::ranges::find(rest, ends_[experts.back()], &Group::first_slot);
      run_groups(context, {rest.begin(), end}, results);
      rest = {end, rest.end()};
    };
    const std::size_t held = chosen_.size() - missing_.size();
    if (held > 0) {
      run_wave(std::span(chosen_).first(held));
    }
    for (std::span<const int> missing = missing_; !missing.empty();) {
      const auto wave = missing.first(std::min<std::size_t>(missing.size(), cache_->size()));
      for (const int expert : wave) {
        cache_->load(expert, context.pool);
      }
      run_wave(wave);
      missing = missing.subspan(wave.size());
    }
    const int columns = context.rows < context.threads ? merge_columns : results.width;
    const int parts = divide_up(results.width, columns);
    context.for_each(context.rows * parts, [&](int task, std::byte* /*scratch*/) {
      const int first = task % parts * columns;
      merge(context, results, task / parts, first, std::min(columns, results.width - first));
    });
  }

 private:
  /// A stack, and its prepared inputs.
  struct Product {
    const Stack* stack;
    ScratchArray<std::byte> inputs;
  };

  [[nodiscard]] bool shares_input() const { return op_.gate.format == op_.up.format; }

  [[nodiscard]] const Group& group_of(const Context& context, int slot) const {
    return groups_[group_of_slot_.in(context.shared_scratch)[slot]];
  }

  [[nodiscard]] int slot_of(const Context& context, int row, int rank) const {
    return slot_of_choice_.in(context.shared_scratch)[row * used_ + rank];
  }

  /// Lists the experts that `ends_` counts any slots for.
  void order_experts() {
    chosen_.clear();
    missing_.clear();
    for (int expert = 0; expert < std::ssize(ends_); ++expert) {
      if (ends_[expert] > 0) {
        (cache_ == nullptr || cache_->request(expert) ? chosen_ : missing_).push_back(expert);
      }
    }
    chosen_.insert(chosen_.end(), missing_.begin(), missing_.end());
  }

  /// A counting sort.
  void sort_choices(const Context& context) {
    const int choices = context.rows * used_;
    const auto expert_of = [&](int choice) {
      const float expert = context.activations[op_.route][choice / used_][choice % used_];
      KAMERTON_ASSERT(expert >= 0 && expert < static_cast<float>(ends_.size()));
      return static_cast<int>(expert);
    };
    std::ranges::fill(ends_, 0);
    for (int choice = 0; choice < choices; ++choice) {
      ++ends_[expert_of(choice)];
    }
    order_experts();
    for (int first = 0; const int expert : chosen_) {
      first += std::exchange(ends_[expert], first);
    }
    for (int choice = 0; choice < choices; ++choice) {
      slot_of_choice_.in(context.shared_scratch)[choice] = ends_[expert_of(choice)]++;
    }
    groups_.clear();
    Group next;
    for (const int expert : chosen_) {
      next.matrix = expert;
      while (next.first_slot < ends_[expert]) {
        next.slots = std::min(ends_[expert] - next.first_slot, settings_.task_tokens);
        std::fill_n(group_of_slot_.in(context.shared_scratch) + next.first_slot, next.slots,
                    static_cast<int>(groups_.size()));
        groups_.push_back(next);
        next.first_slot += next.slots;
        next.first_input += Products::padded(settings_, next.slots);
      }
    }
  }

  void prepare_row(const Context& context, int row, std::byte* scratch) const {
    const float* values =
        normalized(settings_.kernels, op_.norm, context.activations[op_.residual][row],
                   normalized_.in(scratch));
    for (int rank = 0; rank < used_; ++rank) {
      const int slot = slot_of(context, row, rank);
      up_.prepare(values, group_of(context, slot), slot, inputs_.in(context.shared_scratch));
      if (gate_ && !shares_input()) {
        gate_->prepare(values, group_of(context, slot), slot,
                       gate_inputs_.in(context.shared_scratch));
      }
    }
  }

  void run_groups(const Context& context, Groups groups, Rows results) const {
    const Rows hidden{hidden_.in(context.shared_scratch), up_.rows()};
    if (gate_) {
      project(context, groups, Epilogue::gate, {{{&*gate_, gate_inputs_}, {&up_, inputs_}}},
              hidden);
    } else {
      project(context, groups, Epilogue::activate, {{{&up_, inputs_}}}, hidden);
    }
    const int first = groups.front().first_slot;
    const int slots = groups.back().first_slot + groups.back().slots - first;
    context.for_each(slots, [&](int task, std::byte* /*scratch*/) {
      const int slot = first + task;
      down_.prepare(hidden[slot], group_of(context, slot), slot,
                    down_inputs_.in(context.shared_scratch));
    });
    project(context, groups, Epilogue::store, {{{&down_, down_inputs_}}}, results);
  }

  /// Fills each slot's row of `output` from one product, or from two as a gate. A task is one band
  /// of one group, and consecutive tasks read consecutive memory.
  void project(const Context& context, Groups groups, Epilogue kind,
               std::array<Product, 2> products, Rows output) const {
    const int bands = products[0].stack->bands();
    const bool gated = kind == Epilogue::gate;
    context.for_each(static_cast<int>(groups.size()) * bands, [&](int task, std::byte* scratch) {
      const Group& group = groups[task / bands];
      const int band = task % bands;
      const Stack::BandRows rows = products[0].stack->rows_in(group.matrix, band);
      if (rows.count <= 0) {
        return;
      }
      EpilogueTask epilogue{.epilogue = kind,
                            .nonlinearity = op_.nonlinearity,
                            .tokens = group.slots,
                            .rows = rows.count,
                            .output = output[group.first_slot] + rows.first,
                            .output_stride = static_cast<std::size_t>(output.width),
                            .clamped = gated && op_.clamped ? &*op_.clamped : nullptr};
      for (int index = 0; index < (gated ? 2 : 1); ++index) {
        const auto [stack, inputs] = products[index];
        stack->multiply(group, band, inputs.in(context.shared_scratch),
                        {.tokens = group.slots,
                         .sums = sums_[index].in(scratch),
                         .scratch = kernel_scratch_.in(scratch),
                         .prefetch_bytes = settings_.prefetch_bytes});
        epilogue.sums[index] = sums_[index].in(scratch) + rows.skipped;
        epilogue.bias[index] = stack->bias(group.matrix, rows.first);
      }
      settings_.kernels.finish(epilogue);
    });
  }

  void merge(const Context& context, Rows results, int row, int first, int count) const {
    float* sums = context.activations[op_.output.value_or(op_.residual)][row] + first;
    std::fill_n(sums, op_.output ? count : 0, 0.0F);
    const float* weights = context.activations[op_.route][row] + used_;
    const auto add = [&](const float* values, float weight) {
      settings_.kernels.scale(values, weight, count, sums, /*adds=*/true);
    };
    for (int rank = 0; rank < used_; ++rank) {
      add(results[slot_of(context, row, rank)] + first, weights[rank]);
    }
    if (op_.shared) {
      add(context.activations[*op_.shared][row] + first, weights[used_]);
    }
  }

  const ExpertsOp& op_;
  const Settings& settings_;
  ExpertSlots* cache_;
  int used_;
  Stack up_;
  Stack down_;
  std::optional<Stack> gate_;
  std::vector<int> ends_;     ///< Of each expert's slots.
  std::vector<int> chosen_;   ///< The experts, in the order of their slots.
  std::vector<int> missing_;  ///< The last of those, which the cache lacks.
  std::vector<Group> groups_;
  ScratchArray<int> slot_of_choice_;
  ScratchArray<int> group_of_slot_;
  ScratchArray<std::byte> inputs_;  ///< Of `up_`.
  ScratchArray<std::byte> gate_inputs_;
  ScratchArray<std::byte> down_inputs_;
  ScratchArray<float> hidden_;
  ScratchArray<float> results_;
  ScratchArray<float> normalized_;
  ScratchArray<std::byte> kernel_scratch_;
  std::array<ScratchArray<float>, 2> sums_;
};

}  // namespace

std::unique_ptr<Operation> make_experts(const ExpertsOp& op, int used, int max_rows,
                                        const Settings& settings, PackedWeights& weights,
                                        ExpertSlots* cache) {
  return std::make_unique<ExpertsOperation>(op, used, max_rows, settings, weights, cache);
}

}  // namespace kamerton::cpu
