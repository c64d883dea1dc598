#pragma once

#include <string>

#include "backends/gpu/product_kernel.h"

namespace kamerton::gpu {

/// Keeps account, on the device, of which experts of one op are in its slots.
class ExpertCache {
 public:
  /// With no slots, every expert that a batch uses is fetched for it alone.
  ExpertCache(Resources& resources, int experts, int slots, int most_tiles);

  /// Finds a place for each expert that `work` uses, and tells the products where that is.
  [[nodiscard]] Visit place(Queue& queue, const Workload& work, Phase phase) const;

 private:
  int experts_;
  int slots_;
  Kernel place_;
  const Buffer& order_of_use_;
  const Buffer& fetches_;
  const Buffer& kept_tiles_;
  const Buffer& landed_tiles_;
  const Buffer& tally_;
};

/// How often the caches of a stage have hit, in words. Empty if they have not been used.
std::string describe_hits(Resources& resources);

}  // namespace kamerton::gpu
