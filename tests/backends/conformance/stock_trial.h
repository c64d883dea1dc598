#pragma once

#include <map>
#include <vector>

#include "backends/conformance/compare.h"
#include "backends/conformance/suite.h"

namespace kamerton::conformance {

/// Batch sizes on both sides of the usual tile edges.
std::vector<int> usual_row_counts(Size size);

/// Ops that treat each row by itself, at many row counts. The reference answers for a stock of
/// distinct rows, and batches cycle through the stock.
struct StockTrial {
  Program program;
  int stock = 0;  ///< A prime, so that no tile size divides it.
  std::map<ActivationId, std::vector<float>> inputs;
  ActivationId output = 0;
  std::vector<int> row_counts;
  Expected expected;

  /// Sets `expected`, all but its noise.
  void ask_reference();
  /// The message names every batch size that fails.
  void check(const Variant& variant) const;
};

/// A case for the StockTrial that `make(specification)` returns.
template <typename Specification>
Case make_stock_case(std::string group, std::string name, StockTrial (*make)(const Specification&),
                     const Specification& specification) {
  return {std::move(group), std::move(name),
          [=]() -> Check { return std::bind_front(&StockTrial::check, make(specification)); }};
}

}  // namespace kamerton::conformance
