#include "backends/conformance/recurrent_trial.h"

#include <algorithm>
#include <utility>

namespace kamerton::conformance {
namespace {

constexpr ActivationId output_id = 1;
constexpr StateId spare_state = 0;

class RecurrentTrial {
 public:
  explicit RecurrentTrial(const RecurrentPlan& plan)
      : subject_(plan.make_subject(random_)),
        traits_(traits_of(subject_.program.ops.front())),
        schedule_(random_, plan.traffic.histories, plan.traffic.steps),
        limits_(schedule_.limits()) {
    for (const int row : plan.snapshot_rows) {
      snapshots_.push_back({row, limits_.states++});
    }
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      first_states_.push_back(make_state(schedule_.history(sequence)));
    }
    const std::unique_ptr<Stage> stage = start(reference_variant());
    for (int step = 0; step < schedule_.steps(); ++step) {
      make_inputs(schedule_.batch(step).rows());
      const std::vector<float> output = run_step(*stage, step);
      outputs_.push_back({width(output_id), output, subject_.output_noise(output, inputs_[step])});
      for (const Snapshot& snapshot : batch(step).snapshots) {
        taken_.push_back(with_noise(state_of(*stage, snapshot.state)));
      }
    }
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      last_states_.push_back(with_noise(state_of(*stage, schedule_.state(sequence))));
    }
  }

  void check(const Variant& variant) const {
    if (variant.leaves_to_cpu(subject_.program)) {
      return;
    }
    const std::unique_ptr<Stage> stage = start(variant);
    const std::vector<float> spare = state_of(*stage, spare_state);
    auto expected = taken_.begin();
    for (int step = 0; step < schedule_.steps(); ++step) {
      expect_close(schedule_.describe(step), run_step(*stage, step), outputs_[step]);
      for (const auto& [row, state] : batch(step).snapshots) {
        expect_close(fmt::format("snapshot after row {} of {}", row, schedule_.describe(step)),
                     state_of(*stage, state), *expected++);
      }
    }
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      expect_close(fmt::format("state of sequence {}", sequence),
                   state_of(*stage, schedule_.state(sequence)), last_states_[sequence]);
    }
    expect_equal("an unused state", state_of(*stage, spare_state), spare, width(output_id));
  }

 private:
  [[nodiscard]] int width(ActivationId id) const { return subject_.program.activations[id].width; }

  std::vector<float> state_of(Stage& stage, StateId state) const {
    return exported(stage, state, traits_.state_floats);
  }

  [[nodiscard]] Expected with_noise(const std::vector<float>& state) const {
    return {width(output_id), state, subject_.state_noise(state)};
  }

  std::vector<float> make_state(int history) {
    std::vector<float> state(traits_.state_floats, not_a_number);
    if (history > 0 && subject_.vocabulary > 0) {
      // A 0 stands for the sequence's start, so any that precede one must not count.
      std::ranges::generate(state, [&] { return random_.below(subject_.vocabulary + 1); });
    } else if (history > 0) {
      state = random_.values(state.size(), 0.2F);
    }
    return state;
  }

  void make_inputs(int rows) {
    Inputs& inputs = inputs_.emplace_back();
    for (const ActivationId id : traits_.reads) {
      inputs[id] = random_.values(static_cast<std::size_t>(rows) * width(id));
    }
    for (std::size_t row = 0; subject_.shape_row && std::cmp_less(row, rows); ++row) {
      subject_.shape_row(std::span(inputs[0]).subspan(row * width(0), width(0)));
    }
    inputs.try_emplace(output_id, static_cast<std::size_t>(rows) * width(output_id), not_a_number);
    std::ranges::generate(tokens_.emplace_back(subject_.vocabulary > 0 ? rows : 0), [&] {
      // Half come from the first few, which so recur.
      return random_.below(random_.below(2) == 0 ? 4 : subject_.vocabulary);
    });
  }

  /// A stage that holds the first states, half of them by way of a copy.
  [[nodiscard]] std::unique_ptr<Stage> start(const Variant& variant) const {
    std::unique_ptr<Stage> stage = variant.compile(subject_.program, {limits_});
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      const auto bytes = std::as_bytes(std::span(first_states_[sequence]));
      stage->import_slot(
          {CacheGroup::recurrent, sequence % 2 == 0 ? spare_state : schedule_.state(sequence)},
          bytes);
      if (sequence % 2 == 0) {
        stage->copy_slot(CacheGroup::recurrent, {spare_state, schedule_.state(sequence)});
      }
    }
    return stage;
  }

  [[nodiscard]] Batch batch(int step) const {
    Batch whole = schedule_.batch(step);
    whole.tokens = tokens_[step];
    whole.snapshots = {snapshots_.begin(),
                       std::ranges::lower_bound(snapshots_, whole.rows(), {}, &Snapshot::row)};
    return whole;
  }

  std::vector<float> run_step(Stage& stage, int step) const {
    for (const auto& [id, rows] : inputs_[step]) {
      stage.write(id, rows);
    }
    stage.run(batch(step));
    return read_rows(stage, output_id, batch(step).rows(), width(output_id));
  }

  Random random_;
  RecurrentSubject subject_;
  OpTraits traits_;
  Schedule schedule_;
  StageLimits limits_;
  std::vector<Snapshot> snapshots_;
  std::vector<std::vector<float>> first_states_;
  std::vector<Inputs> inputs_;
  std::vector<std::vector<Token>> tokens_;
  std::vector<Expected> outputs_;
  std::vector<Expected> taken_;  ///< By step, and then by snapshot.
  std::vector<Expected> last_states_;
};

}  // namespace

Case make_recurrent_case(std::string group, std::string name, const RecurrentPlan& plan) {
  return make_case<RecurrentTrial>(std::move(group), std::move(name), plan);
}

Traffic ragged_traffic(Size size) {
  Traffic traffic{{0, 70, 0, 1, 0},
                  {{{0, 1}},
                   {{0, 1}},
                   {{1, 1}},
                   {{0, 1}},
                   {{2, 2}},
                   {{2, 65}},
                   decode_step(5),
                   {{3, 1}, {0, 17}, {4, 1}, {2, 3}, {1, 2}},
                   {{4, 1}, {1, 1}},
                   {{0, 1}}}};
  if (size == Size::full) {
    traffic.steps.insert(traffic.steps.end(),
                         {{{3, 63}}, {{4, 64}, {1, 130}, {0, 1}}, decode_step(5)});
  }
  return traffic;
}

Traffic lengthy_traffic(Size size) {
  return {{0}, {{{0, size == Size::full ? 600 : 130}}, {{0, 1}}, {{0, 128}}}};
}

RecurrentPlan with_snapshots(std::function<RecurrentSubject(Random&)> make_subject) {
  return {std::move(make_subject),
          {{5, 0, 70}, {{{0, 1}, {1, 140}, {2, 20}}, decode_step(3), {{2, 3}, {0, 1}, {1, 30}}}},
          {0, 1, 2, 20, 90, 140, 150}};
}

std::vector<float> exported(Stage& stage, StateId state, std::size_t floats) {
  std::vector<float> values(floats);
  stage.export_slot({CacheGroup::recurrent, state}, std::as_writable_bytes(std::span(values)));
  return values;
}

}  // namespace kamerton::conformance
