#include "backends/cpu/system/thread_plan.h"

#include <algorithm>

#include "base/error.h"

namespace kamerton::cpu {
namespace {

constexpr int max_threads = 1024;

void keep_only(std::span<const int> wanted, Topology& topology) {
  for (const int number : wanted) {
    if (std::ranges::count(topology.cpus, number, &LogicalCpu::number) == 0) {
      throw ArgumentError(
          "CPU {} is not one of the {} that this process may use; correct -C or -Cr", number,
          topology.cpus.size());
    }
  }
  std::erase_if(topology.cpus,
                [&](const LogicalCpu& cpu) { return std::ranges::count(wanted, cpu.number) == 0; });
}

}  // namespace

ThreadPlan plan_threads(const ThreadOptions& options, Topology topology) {
  for (const int count : {options.decode, options.prefill}) {
    if (count < 0 || count > max_threads) {
      throw ArgumentError("cannot run {} threads; set -t and -tb to at most {}", count,
                          max_threads);
    }
  }
  const bool chosen = !options.cpus.empty();
  if (chosen) {
    keep_only(options.cpus, topology);
  }
  ThreadPlan plan;
  // Whoever names CPUs means each of them to be used.
  const int usual = chosen ? topology.concurrency() : topology.default_threads();
  plan.decode = options.decode > 0 ? options.decode : usual;
  plan.prefill = options.prefill > 0 ? options.prefill : plan.decode;
  plan.concurrency = topology.concurrency();
  const int threads = std::max(plan.decode, plan.prefill);

  // Threads that fit on the performance cores are kept off the others.
  const bool hybrid = std::ranges::any_of(topology.cpus, &LogicalCpu::efficiency);
  const bool performance_only = !chosen && hybrid && threads <= topology.default_threads();
  std::vector<int> shared;
  for (const LogicalCpu& cpu : topology.cpus) {
    if (chosen || (performance_only && !cpu.efficiency)) {
      shared.push_back(cpu.number);
    }
  }
  plan.cpus.assign(threads, shared);
  if (options.strict) {
    for (int thread = 0; thread < threads; ++thread) {
      plan.cpus[thread] = {topology.cpus[thread % topology.cpus.size()].number};
    }
  }
  return plan;
}

ScopedAffinity::ScopedAffinity(std::span<const int> cpus) {
  if (cpus.empty() || sched_getaffinity(0, sizeof(previous_), &previous_) != 0) {
    return;
  }
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int cpu : cpus) {
    CPU_SET(cpu, &set);
  }
  // It fails only if those CPUs have since gone offline, and then any other will do.
  changed_ = sched_setaffinity(0, sizeof(set), &set) == 0;
}

ScopedAffinity::~ScopedAffinity() {
  if (changed_) {
    sched_setaffinity(0, sizeof(previous_), &previous_);
  }
}

}  // namespace kamerton::cpu
