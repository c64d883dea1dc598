#pragma once

#include <optional>
#include <span>

#include "backends/cuda/arena.h"
#include "backends/cuda/expert_cache.h"
#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/passes.h"

namespace kamerton::cuda {

/// A Route op on the device.
class Route {
 public:
  Route(const RouteOp& op, std::span<float* const> activations, int most_tokens, Arena& arena);

  void reserve(WorkspaceSize& size, int most_tokens) const;
  void lower(const Lowering& lowering) const;

 private:
  Router router_;
};

/// Whether the CPU can give an expert the bits that the card gives it.
bool cpu_can_imitate(const ExpertsOp& op, int used, const Hardware& hardware);

/// An Experts op on the device. The choice never comes back to the engine's thread.
///
/// Decode multiplies each token by itself, and a prompt sorts its rows by expert. With a cache, the
/// experts that have few of a short prompt's rows also go token by token, wherever they are. Only
/// those kernels have twins on the CPU, so the results do not depend on what the cache holds.
class Experts {
 public:
  struct Shape {
    int used = 0;
    int most_tokens = 0;
    std::optional<int> cache_slots;  ///< If set, the device keeps only that many of the experts.
  };

  Experts(const ExpertsOp& op, std::span<float* const> activations, const Shape& shape,
          const Settings& settings, Arena& arena);

  [[nodiscard]] const std::optional<ExpertCache>& cache() const { return cache_; }
  /// Null unless the CPU can run its misses.
  [[nodiscard]] const HostedExperts* hosted() const {
    return shares_with_cpu_ ? &decode_.hosted : nullptr;
  }
  /// Whether such a batch wants a Prefetcher to have begun.
  [[nodiscard]] bool prefetches(int rows, bool on_outputs) const {
    return cache_ && !on_outputs && rows > short_prompt_;
  }

  void reserve(WorkspaceSize& size, int most_tokens) const;
  void lower(const Lowering& lowering) const;

 private:
  /// One way to launch the products of single tokens, and the CPU's imitation of it.
  struct TokenPath {
    Hardware hardware;
    MatvecTuning tuning;
    /// It takes a prompt's experts with few rows, and adds to what the sorted rows have given.
    bool beside_sorted = false;
    int input_threads = 0;
    HostedExperts hosted;
  };

  [[nodiscard]] int hidden_width() const { return up_.parts[0].matrix.rows; }
  /// A token's hidden rows are each padded with zeros to whole tiles.
  [[nodiscard]] int padded_hidden() const { return round_up(hidden_width(), tile_columns); }
  [[nodiscard]] TokenPath add_imitation(TokenPath path) const;
  [[nodiscard]] float* hidden_rows(const Lowering& lowering, const TokenPath& path) const;
  [[nodiscard]] ExpertChoice token_choice(const Workspace& workspace) const;

  void lower_fetch(const Lowering& lowering, const TokenPath& path, int few_rows) const;
  void lower_token_gates(const Lowering& lowering, const TokenPath& path) const;
  void lower_token_sums(const Lowering& lowering, const TokenPath& path) const;
  /// Returns the pass that combines the results.
  [[nodiscard]] Launch lower_sorted(const Lowering& lowering) const;

  Input input_;
  ExpertChoice choice_;
  int experts_;
  int short_prompt_;  ///< The most rows in one.
  std::optional<ExpertCache> cache_;
  Product up_;
  Product down_;
  float* hidden_ = nullptr;  ///< For decode.
  bool takes_tokens_ = false;
  bool shares_with_cpu_ = false;
  TokenPath decode_;
  TokenPath prompt_;
};

}  // namespace kamerton::cuda
