#include "tuning/contention.h"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <future>
#include <system_error>
#include <vector>

#include "base/error.h"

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
  const auto spin = [=] {
    const std::chrono::nanoseconds before = spin_until(start);
    return spin_until(start + window) - before;
  };
  std::vector<std::future<std::chrono::nanoseconds>> times(threads);
  try {
    std::ranges::generate(times, [&] { return std::async(std::launch::async, spin); });
  } catch (const std::system_error& error) {
    throw ResourceError("cannot start {} threads: {}; set fewer with -t", threads,
                        error.code().message());
  }
  return std::ranges::any_of(times, [&](auto& time) { return time.get() < window * 4 / 5; });
}

}  // namespace kamerton
