#pragma once

#include <array>
#include <span>
#include <vector>

#include "backends/cuda/kernels/expert_cache.h"

namespace kamerton::cuda {

/// Sends a large batch's experts ahead of their layer, while the layer before runs. It uses the
/// copy engine, which takes no multiprocessor from the products.
///
/// The choice is not made yet. So for a batch of n tokens, it sends the experts that the last n
/// needed. `fetch_experts` brings any others.
class Prefetcher {
 public:
  explicit Prefetcher(std::size_t most_pools);

  /// Waits for the stream's earlier work, to see what the caches hold. The pools must last for the
  /// batch, and take the landings in turns.
  void begin(Stream& stream, std::span<const ExpertPool* const> pools, int tokens);

  // Each pool's kernels lie between these two.

  /// Holds the stream's later work until the experts that it returns have arrived.
  ExpertSet acquire(Stream& stream);
  void release(Stream& stream);

 private:
  struct Landing {
    ExpertSet sent{};
    Event arrived = create_event();
    Event released = create_event();
  };

  void send(std::size_t index);

  PinnedBuffer states_;
  Stream copies_;
  std::array<Landing, 2> landings_;
  std::span<const ExpertPool* const> pools_;
  std::size_t current_ = 0;
  int tokens_ = 0;
};

}  // namespace kamerton::cuda
