#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backends/cpu/offloaded_linear.h"
#include "backends/offload_request.h"

namespace kamerton::cpu {

/// Decides which of a stage's Linear ops go to the NPU, and tells the user.
class OffloadedLayers {
 public:
  OffloadedLayers(const Program& program, const Picks& picks, const Settings& settings)
      : program_(program), settings_(settings), request_(OffloadRequest::read(picks)) {}

  /// The operation for op `index`: `on_cpu` itself, unless it is a Linear of a layer that was asked
  /// for.
  [[nodiscard]] std::unique_ptr<Operation> wrap(int index, int max_rows,
                                                std::unique_ptr<Operation> on_cpu);

  /// Copies whole layers to the NPU, from the first, within its budget and `spare_bytes`. It never
  /// fails for the NPU's sake.
  void load(OffloadLink& link, std::uint64_t spare_bytes);

 private:
  using Layer = std::vector<OffloadedLinear*>;

  struct Outcome {
    int layers = 0;
    std::uint64_t bytes = 0;
    std::string shortfall;  ///< Why later layers were left out, if any was.
  };

  [[nodiscard]] Outcome attach(MatrixOffload& offload, OffloadLink& link, int min_rows,
                               std::uint64_t budget) const;
  void report(const Outcome& outcome, int min_rows, std::uint64_t budget) const;

  const Program& program_;
  const Settings& settings_;
  OffloadRequest request_;
  std::map<std::ptrdiff_t, Layer> layers_;
};

}  // namespace kamerton::cpu
