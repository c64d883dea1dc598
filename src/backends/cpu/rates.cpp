#include "backends/cpu/rates.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "backends/cpu/system/host_buffer.h"

namespace kamerton::cpu {
namespace {

constexpr int passes = 5;

/// The most that `pass`, which returns an amount of work, does in a second.
double best_rate(const auto& pass) {
  double best = 0;
  for (int index = 0; index < passes; ++index) {
    const auto start = std::chrono::steady_clock::now();
    const double work = pass();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, work / elapsed.count());
  }
  return best;
}

double read_rate(const Settings& settings, ThreadPool& pool) {
  // Several times the last-level cache of most machines, unless memory is short.
  const std::size_t bytes = std::min<std::uint64_t>(512 << 20, read_memory().free / 4);
  constexpr std::size_t task_bytes = std::size_t{64} << 10;
  const auto tasks = static_cast<int>(std::max<std::size_t>(1, bytes / band_panels / task_bytes));
  const std::size_t panel_stride = tasks * task_bytes + 1024;
  const HostBuffer memory(panel_stride * band_panels, "memory to time");
  pool.run(pool.plan().decode, tasks, [&](int task, int /*thread*/) {
    for (int panel = 0; panel < band_panels; ++panel) {
      std::memset(memory.data() + panel * panel_stride + task * task_bytes, 1, task_bytes);
    }
  });
  return best_rate([&] {
    pool.run(pool.plan().decode, tasks, [&](int task, int /*thread*/) {
      settings.kernels.read_probe({memory.data() + task * task_bytes, panel_stride}, task_bytes);
    });
    return static_cast<double>(tasks * task_bytes * band_panels);
  });
}

double multiply_rate(const Settings& settings, ThreadPool& pool) {
  constexpr int rounds = 20'000;
  return best_rate([&] {
    std::atomic<std::int64_t> operations = 0;
    pool.run(pool.plan().prefill, 16 * pool.plan().prefill, [&](int /*task*/, int /*thread*/) {
      operations += settings.kernels.multiply_probe(rounds);
    });
    return static_cast<double>(operations);
  });
}

}  // namespace

DeviceRates measure_rates(const Settings& settings) {
  const auto measure = [&](bool generating, const auto& rate) {
    ThreadPool pool(settings.plan(generating));
    const ScopedAffinity affinity(pool.plan().cpus.front());
    return rate(settings, pool);
  };
  return {measure(true, read_rate), measure(false, multiply_rate)};
}

}  // namespace kamerton::cpu
