#include "backends/conformance/stock_trial.h"

#include <algorithm>

#include "backends/conformance/data.h"

namespace kamerton::conformance {
namespace {

/// A batch of `rows` rows from a stock, starting at a different one for each batch size.
std::vector<float> cycle(std::span<const float> stock, int stock_rows, int rows) {
  const std::size_t width = stock.size() / stock_rows;
  std::vector<float> batch;
  batch.reserve((rows + 1) * width);
  for (int row = 0; row < rows; ++row) {
    const auto source = stock.subspan((row + rows) % stock_rows * width, width);
    batch.insert(batch.end(), source.begin(), source.end());
  }
  return batch;
}

std::vector<float> run_batch(const StockTrial& trial, Stage& stage, int rows, int limit) {
  for (const auto& [id, values] : trial.inputs) {
    std::vector<float> batch = cycle(values, trial.stock, rows);
    // What lies beyond the batch must not leak into it.
    batch.insert(batch.end(), rows < limit ? trial.program.activations[id].width : 0, not_a_number);
    stage.write(id, batch);
  }
  run_rows(stage, rows);
  return read_rows(stage, trial.output, rows, trial.program.activations[trial.output].width);
}

Expected cycle(const Expected& stock, int stock_rows, int rows) {
  return {stock.width, cycle(stock.values, stock_rows, rows), cycle(stock.noise, stock_rows, rows)};
}

/// A lone Experts op gives the same bits whatever its cache holds, cold or warm.
void check_caches(const StockTrial& trial, const Variant& variant, int limit) {
  constexpr int all = 1000;
  std::map<int, std::vector<float>> first_results;
  for (const int slots : {all, 0, 3}) {
    StageOptions options = options_for_rows(limit);
    options.cached = {0};
    options.expert_slots = slots;
    const auto stage = variant.compile(trial.program, options);
    for (const int rows : trial.row_counts) {
      const std::string what = fmt::format("{} rows with {} slots", rows, slots);
      const std::vector<float> results = run_batch(trial, *stage, rows, limit);
      if (slots == all) {
        expect_close(what, results, cycle(trial.expected, trial.stock, rows));
        first_results[rows] = results;
      } else {
        expect_equal(what, results, first_results[rows], trial.expected.width);
        expect_equal(what + ", again", run_batch(trial, *stage, rows, limit), results,
                     trial.expected.width);
      }
    }
  }
}

}  // namespace

std::vector<int> usual_row_counts(Size size) {
  if (size == Size::small) {
    return {1, 2, 3, 9, 33, 70};
  }
  return {1, 2, 3, 8, 9, 17, 33, 64, 65, 130, 300, 600, 4};
}

void StockTrial::ask_reference() {
  const auto stage = reference_variant().compile(program, options_for_rows(stock));
  expected = {program.activations[output].width, run_batch(*this, *stage, stock, stock)};
}

void StockTrial::check(const Variant& variant) const {
  const int limit = std::ranges::max(row_counts);
  const auto stage = variant.compile(program, options_for_rows(limit));
  std::string failures;
  for (const int rows : row_counts) {
    try {
      expect_close(fmt::format("{} rows", rows), run_batch(*this, *stage, rows, limit),
                   cycle(expected, stock, rows));
    } catch (const Mismatch& mismatch) {
      failures += failures.empty() ? mismatch.what() : fmt::format(" +{}", rows);
    }
  }
  if (!failures.empty()) {
    throw Mismatch("{}", failures);
  }
  if (variant.device->info().caches_experts &&
      std::holds_alternative<ExpertsOp>(program.ops.front())) {
    check_caches(*this, variant, limit);
  }
}

}  // namespace kamerton::conformance
