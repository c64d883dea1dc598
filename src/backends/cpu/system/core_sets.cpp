#include "backends/cpu/system/core_sets.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <iterator>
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

using CoreSets = std::map<std::string, std::set<int>, std::less<>>;

void add_set(CoreSets& sets, const std::set<int>& cpus, const Topology& topology) {
  if (cpus.size() > 1 && std::ssize(cpus) <= topology.concurrency()) {
    sets[name_of(cpus)] = cpus;
  }
}

/// A phone with no little cores, such as a Snapdragon 8 Elite, has more fast ones than its memory
/// can feed. The two halves of a cluster are alike, but not those of several.
void add_halves(CoreSets& sets, const std::set<int>& cpus, bool both, const Topology& topology) {
  constexpr std::size_t fewest = 6;
  if (cpus.size() >= fewest) {
    const auto middle = std::next(cpus.begin(), std::ssize(cpus) / 2);
    add_set(sets, {cpus.begin(), middle}, topology);
    if (both) {
      add_set(sets, {middle, cpus.end()}, topology);
    }
  }
}

/// One thread for each core: of each cluster of like cores, and of that with all faster ones.
CoreSets pinned_sets(const Topology& topology) {
  std::map<std::pair<bool, int>, std::set<int>> clusters;
  for (const LogicalCpu& cpu : topology.cpus) {
    if (!cpu.sibling) {
      clusters[{cpu.efficiency, -cpu.capacity}].insert(cpu.number);
    }
  }
  const bool halves =
      clusters.size() > 1 && std::ranges::none_of(topology.cpus, &LogicalCpu::efficiency);
  CoreSets sets;
  std::set<int> so_far;
  for (const auto& [speed, cluster] : clusters) {
    so_far.insert(cluster.begin(), cluster.end());
    for (const std::set<int>& cpus : {cluster, so_far}) {
      add_set(sets, cpus, topology);
      if (halves) {
        add_halves(sets, cpus, cpus != cluster, topology);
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
