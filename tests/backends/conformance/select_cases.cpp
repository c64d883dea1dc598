#include <algorithm>
#include <array>
#include <cmath>

#include "backends/conformance/compare.h"
#include "backends/conformance/data.h"
#include "backends/conformance/predictions.h"
#include "backends/conformance/suite.h"
#include "base/arithmetic.h"

namespace kamerton::conformance {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

struct LogitRow {
  std::vector<float> logits;
  std::vector<LogitAdjustment> adjustments;
  std::vector<std::uint32_t> allowed;

  [[nodiscard]] int vocabulary() const { return static_cast<int>(logits.size()); }
};

/// Turns row `index` of random logits into a kind of trouble.
using Trouble = void (*)(LogitRow& row, Random& random, int index);

void add_offset(LogitRow& row, Random& /*random*/, int index) {
  // Far enough either way that exp overflows or vanishes unless the largest is taken out first.
  constexpr std::array offsets{0.0F, 200.0F, -200.0F};
  for (float& logit : row.logits) {
    logit += offsets[index % offsets.size()];
  }
  row.logits[index % 2 == 0 ? row.vocabulary() - 1 : 0] += 15;
}

/// The best tokens all sit together, so that one thread or block sees them all.
void sort_logits(LogitRow& row, Random& /*random*/, int index) {
  std::ranges::sort(row.logits);
  if (index % 2 == 1) {
    std::ranges::reverse(row.logits);
  }
}

/// Leaves multiples of a power of two, on which the adjustments below are exact.
void make_ties(LogitRow& row, Random& random, int index) {
  constexpr std::array levels{1024, 16, 1};
  for (float& logit : row.logits) {
    logit = static_cast<float>(random.below(levels[index % levels.size()]) - 8) / 64;
  }
}

void make_signed_zeros(LogitRow& row, Random& random, int /*index*/) {
  for (float& logit : row.logits) {
    logit = random.below(2) == 0 ? 0.0F : -0.0F;
  }
}

void adjust(LogitRow& row, Random& random, int index) {
  make_ties(row, random, index);
  constexpr std::array counts{300, 1, 0, 1500};
  std::vector<int> tokens = random.permutation(row.vocabulary());
  tokens.resize(std::min(row.vocabulary(), counts[index % counts.size()]));
  for (const Token token : tokens) {
    const float bias = token % 19 == 0 ? -infinity : static_cast<float>(random.below(97) - 48) / 4;
    row.adjustments.push_back({token, bias, std::ldexp(1.0F, random.below(3) - 1),
                               static_cast<float>(random.below(9) - 2) / 2});
  }
}

void mask(LogitRow& row, Random& random, int index) {
  // Half the tokens, fewer than are asked for, no mask at all, one token, and none.
  const std::array counts{row.vocabulary() / 2, 5, -1, 1, 0};
  const int count = counts[index % counts.size()];
  if (count < 0) {
    return;
  }
  row.allowed.resize(divide_up(row.vocabulary(), 32));
  for (int drawn = 0; drawn < count; ++drawn) {
    const int token = random.below(row.vocabulary());
    row.allowed[token / 32] |= 1U << (token % 32);
  }
  // Bits past the vocabulary mean nothing.
  row.allowed.back() |= ~1U << ((row.vocabulary() - 1) % 32);
}

void adjust_and_mask(LogitRow& row, Random& random, int index) {
  adjust(row, random, index);
  mask(row, random, index);
}

void spoil(LogitRow& row, Random& random, int index) {
  constexpr std::array values{not_a_number, -infinity, infinity, -not_a_number};
  const float value = values[index % values.size()];
  row.logits[random.below(row.vocabulary())] = value;
  if (index >= std::ssize(values)) {
    std::fill(row.logits.begin(), row.logits.end() - index % 3, value);
  }
}

void mask_spoiled(LogitRow& row, Random& random, int index) {
  mask(row, random, index);
  for (int token = 0; token < row.vocabulary() && !row.allowed.empty(); token += 3) {
    if (((row.allowed[token / 32] >> (token % 32)) & 1U) == 0) {
      row.logits[token] = token % 2 == 0 ? not_a_number : infinity;
    }
  }
}

struct SelectShape {
  int vocabulary = 0;
  Trouble trouble = nullptr;
  int rows = 11;
};

/// Select on rows taken one at a time, then in threes, then all together.
class SelectTrial {
 public:
  explicit SelectTrial(const SelectShape& shape)
      : program_{{{"logits", shape.vocabulary}}, {KeepOutputsOp{{0}}, SelectOp{0}}},
        options_(options_for_rows(shape.rows)),
        rows_(shape.rows) {
    Random random;
    for (int index = 0; index < shape.rows; ++index) {
      rows_[index].logits = random.values(shape.vocabulary, 4);
      shape.trouble(rows_[index], random, index);
      options_.limits.adjustments += static_cast<int>(rows_[index].adjustments.size());
    }
    expected_ = run(*reference_variant().compile(program_, options_), 0, shape.rows);
  }

  void check(const Variant& variant) const {
    // What summing a vocabulary's exponentials in floats can lose.
    constexpr float tolerance = 1e-3F;
    const auto stage = variant.compile(program_, options_);
    const auto total = static_cast<int>(rows_.size());
    for (const int count : {1, 3, total}) {
      for (int first = 0; first + count <= total; first += count) {
        expect_predictions(fmt::format("from row {}", first), run(*stage, first, count),
                           std::span(expected_).subspan(first, count), tolerance);
      }
    }
    expect_predictions("no outputs", save(run_rows(*stage, 1)), {}, tolerance);
  }

 private:
  std::vector<SavedPrediction> run(Stage& stage, int first, int count) const {
    constexpr std::array candidates{40, max_candidates, 1, 2, 33, 127, 1};
    std::vector<float> logits;
    std::vector<OutputRequest> outputs;
    for (int index = first; index < first + count; ++index) {
      const LogitRow& row = rows_[index];
      logits.insert(logits.end(), row.logits.begin(), row.logits.end());
      outputs.push_back(
          {index - first,
           {candidates[index % candidates.size()], index % 4 == 0, row.adjustments, row.allowed}});
    }
    stage.write(0, logits);
    return save(run_rows(stage, count, outputs));
  }

  Program program_;
  StageOptions options_;
  std::vector<LogitRow> rows_;
  std::vector<SavedPrediction> expected_;
};

/// The cap has a closed form, so the answer needs no reference. A bias comes after it.
void check_soft_cap(const Variant& variant, int vocabulary) {
  constexpr float cap = 12;
  const Program program{{{"logits", vocabulary}}, {KeepOutputsOp{{0}}, SelectOp{0, cap}}};
  StageOptions options = options_for_rows(1);
  options.limits.adjustments = 1;
  const auto stage = variant.compile(program, options);
  std::vector<float> logits = Random().values(vocabulary, cap);
  stage->write(0, logits);
  const LogitAdjustment favor{.token = vocabulary - 1, .bias = 3 * cap};
  const OutputRequest output{0, {.logits_from = 0, .adjustments = {&favor, 1}}};
  const Prediction prediction = run_rows(*stage, 1, {&output, 1}).front();

  for (float& logit : logits) {
    logit = static_cast<float>(cap * std::tanh(double{logit} / cap));
  }
  logits.back() += favor.bias;
  expect_close("logits", prediction.logits,
               {vocabulary, logits, relative_noise(logits, vocabulary, 0x1p-21F)});
}

}  // namespace

void add_select_cases(std::vector<Case>& cases, Size size) {
  const auto add = [&](std::string name, const SelectShape& shape) {
    cases.push_back(make_case<SelectTrial>("Select", std::move(name), shape));
  };
  const int medium = size == Size::full ? 32003 : 2051;
  add("plain", {medium, add_offset});
  add("sorted", {medium, sort_logits});
  add("ties", {medium, make_ties});
  add("signed_zeros", {300, make_signed_zeros, 3});
  add("adjustments", {5000, adjust});
  add("masks", {medium, mask});
  add("not_finite", {5000, spoil});
  add("masked_not_finite", {1024, mask_spoiled});
  add("tiny_vocabulary", {7, adjust_and_mask});
  add("many_outputs", {1001, adjust_and_mask, 70});
  cases.push_back({"Select", "soft_cap", [=]() -> Check {
                     return [=](const Variant& variant) { check_soft_cap(variant, medium); };
                   }});
  if (size == Size::full) {
    add("large_vocabulary", {151936, add_offset, 4});
    add("largest_vocabulary", {262147, adjust_and_mask, 3});
  }
}

}  // namespace kamerton::conformance
