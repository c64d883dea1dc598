#include "tuning/contention.h"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <thread>
#include <vector>

namespace kamerton {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// The processor time that the calling thread has had, once it has spun until `end`.
std::chrono::nanoseconds spin_until(Clock::time_point end) {
  while (Clock::now() < end) {
  }
  timespec used{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
}

}  // namespace

bool cores_are_shared(int threads) {
  constexpr std::chrono::nanoseconds window = 80ms;
  // New threads may start on one core, and the system takes a while to spread them.
  const Clock::time_point start = Clock::now() + 20ms;
  std::vector<std::chrono::nanoseconds> times(threads);
  std::vector<std::thread> spinners;
  spinners.reserve(threads);
  for (std::chrono::nanoseconds& time : times) {
    spinners.emplace_back([&] {
      const std::chrono::nanoseconds before = spin_until(start);
      time = spin_until(start + window) - before;
    });
  }
  std::ranges::for_each(spinners, &std::thread::join);
  return std::ranges::any_of(times, [&](auto time) { return time < window * 4 / 5; });
}

}  // namespace kamerton
