#pragma once

#include <sched.h>

#include <span>
#include <vector>

#include "backends/cpu/system/topology.h"

namespace kamerton::cpu {

/// How many threads to run, and where.
struct ThreadPlan {
  int decode = 1;
  int prefill = 1;
  /// Threads beyond this many wait for a CPU, so spinning would only hold the others up.
  int concurrency = 1;
  /// For each thread, the CPUs to run on; empty leaves it alone. Thread 0 is the caller's.
  std::vector<std::vector<int>> cpus{{}};

  [[nodiscard]] int threads() const { return static_cast<int>(cpus.size()); }
};

/// Throws ArgumentError for a CPU that the topology lacks, or an absurd thread count.
ThreadPlan plan_threads(const ThreadOptions& options, Topology topology);

/// Confines the calling thread to some CPUs, if there are any, until it is destroyed.
class ScopedAffinity {
 public:
  explicit ScopedAffinity(std::span<const int> cpus);
  ScopedAffinity(const ScopedAffinity&) = delete;
  ScopedAffinity& operator=(const ScopedAffinity&) = delete;
  ~ScopedAffinity();

 private:
  cpu_set_t previous_{};
  bool changed_ = false;
};

}  // namespace kamerton::cpu
