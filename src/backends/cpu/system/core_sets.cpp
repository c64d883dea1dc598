#include "backends/cpu/system/core_sets.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <set>

namespace kamerton::cpu {
namespace {

std::string name_of(const std::set<int>& cpus) {
  std::string name;
  for (const int cpu : cpus) {
    if (!cpus.contains(cpu - 1)) {
      name += fmt::format("{}{}", name.empty() ? '@' : '+', cpu);
    } else if (!cpus.contains(cpu + 1)) {
      name += fmt::format("-{}", cpu);
    }
  }
  return name;
}

/// One thread for each core: of each cluster of like cores, and of that with all faster ones.
std::map<std::string, std::set<int>, std::less<>> pinned_sets(const Topology& topology) {
  std::map<std::pair<bool, int>, std::set<int>> clusters;
  for (const LogicalCpu& cpu : topology.cpus) {
    if (!cpu.sibling) {
      clusters[{cpu.efficiency, -cpu.capacity}].insert(cpu.number);
    }
  }
  std::map<std::string, std::set<int>, std::less<>> sets;
  std::set<int> so_far;
  for (const auto& [speed, cluster] : clusters) {
    so_far.insert(cluster.begin(), cluster.end());
    for (const std::set<int>& cpus : {cluster, so_far}) {
      if (cpus.size() > 1 && std::ssize(cpus) <= topology.concurrency()) {
        sets[name_of(cpus)] = cpus;
      }
    }
  }
  return sets;
}

}  // namespace

std::vector<std::string> list_core_sets(const Topology& topology) {
  const int usual = topology.default_threads();
  const auto cores =
      static_cast<int>(std::ranges::count(topology.cpus, false, &LogicalCpu::sibling));
  const std::set<int, std::greater<>> counts{
      topology.concurrency(), std::min(cores, topology.concurrency()), usual * 3 / 4, usual / 2};
  std::vector<std::string> names{"auto"};
  for (const int count : counts) {
    if (count > 0 && count != usual) {
      names.push_back(std::to_string(count));
    }
  }
  for (const auto& [name, cpus] : pinned_sets(topology)) {
    names.push_back(name);
  }
  return names;
}

ThreadPlan plan_core_set(std::string_view name, int threads, const ThreadOptions& options,
                         const Topology& topology) {
  if (name.starts_with('@')) {
    const std::set<int> cpus = pinned_sets(topology).find(name)->second;
    return plan_threads({.cpus = {cpus.begin(), cpus.end()}, .strict = true}, topology);
  }
  const int count = name == "auto" ? threads : std::stoi(std::string(name));
  return plan_threads({count, count, options.cpus, options.strict}, topology);
}

}  // namespace kamerton::cpu
