#include "backends/conformance/recurrent_trial.h"

namespace kamerton::conformance {
namespace {

constexpr ActivationId output_id = 1;

RecurrentSubject ngram(WeightFormat format, int columns, int longest, Random& random) {
  NgramOp op = random.ngram(format, columns, longest);
  op.output = output_id;
  const int width = static_cast<int>(op.heads.size()) * columns;
  return {
      .program = {{{"unused", 1}, {"output", width}}, {op}},
      .output_noise =
          [=](std::span<const float> output, const Inputs& /*inputs*/) {
            return relative_noise(output, columns, 0x1p-21F);
          },
      .state_noise = [](std::span<const float> state) { return std::vector<float>(state.size()); },
      .vocabulary = 250'000};
}

}  // namespace

void add_ngram_cases(std::vector<Case>& cases, Size size) {
  using enum WeightFormat;
  const auto add = [&](std::string name, const RecurrentPlan& plan) {
    cases.push_back(make_recurrent_case("Ngram", std::move(name), plan));
  };
  add("trigrams_IQ4_NL", {std::bind_front(ngram, iq4_nl, 160, 3), ragged_traffic(size)});
  add("bigrams_F16", {std::bind_front(ngram, f16, 20, 2), lengthy_traffic(size)});
  add("crowded_Q4_K", {std::bind_front(ngram, q4_k, 256, 5), crowded_traffic(18)});
  add("snapshots", with_snapshots(std::bind_front(ngram, q8_0, 32, 4)));
}

}  // namespace kamerton::conformance
