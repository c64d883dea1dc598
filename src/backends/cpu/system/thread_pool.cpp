#include "backends/cpu/system/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace kamerton::cpu {
namespace {

using Clock = std::chrono::steady_clock;

/// Longer than the gaps within a step and between steps, and far shorter than a person notices.
constexpr auto spin_time = std::chrono::microseconds(1000);
constexpr int spins_per_clock_reading = 64;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// Takes the first or the last task of a share.
template <typename Range>
std::optional<int> take(std::atomic<Range>& share, bool first) {
  Range range = share.load(std::memory_order_relaxed);
  while (range.first < range.end) {
    const Range rest =
        first ? Range{range.first + 1, range.end} : Range{range.first, range.end - 1};
    if (share.compare_exchange_weak(range, rest, std::memory_order_acquire)) {
      return first ? range.first : rest.end;
    }
  }
  return std::nullopt;
}

}  // namespace

void ThreadPool::Waiter::wait_until(const auto& ready, bool crowded) {
  const Clock::time_point deadline = Clock::now() + spin_time;
  do {
    for (int spin = 0; spin < (crowded ? 1 : spins_per_clock_reading); ++spin) {
      if (ready()) {
        return;
      }
      relax();
    }
    if (crowded) {
      std::this_thread::yield();
    }
  } while (Clock::now() < deadline);
  std::unique_lock lock(mutex_);
  // Sequentially consistent, like the condition: either `wake` sees this, or this sees the change.
  asleep_ = true;
  condition_.wait(lock, ready);
  asleep_ = false;
}

void ThreadPool::Waiter::wake() {
  if (asleep_) {
    // The sleeper holds the mutex from its last check until it is waiting.
    mutex_.lock();
    mutex_.unlock();
    condition_.notify_one();
  }
}

ThreadPool::ThreadPool(ThreadPlan plan) : plan_(std::move(plan)), slots_(plan_.threads()) {
  workers_.reserve(slots_.size());
  try {
    for (int thread = 1; thread < plan_.threads(); ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    throw ResourceError("cannot start {} threads: {}; lower -t and -tb", plan_.threads(),
                        error.code().message());
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  stop();
}

void ThreadPool::stop() {
  stopping_ = true;
  for (Slot& slot : slots_) {
    slot.waiter.wake();
  }
  for (std::thread& worker : workers_) {
    worker.join();
  }
}

void ThreadPool::run_job(int threads, int tasks, Job job) {
  threads = std::min({threads, tasks, plan_.threads()});
  if (threads <= 1) {
    for (int task = 0; task < tasks; ++task) {
      job.call(job.context, task, 0);
    }
    return;
  }
  job_ = job;
  job_threads_.store(threads, std::memory_order_relaxed);
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto boundary = [&](std::int64_t thread) {
    return static_cast<std::int32_t>(thread * tasks / threads);
  };
  for (int thread = 0; thread < threads; ++thread) {
    slots_[thread].share.store({boundary(thread), boundary(thread + 1)}, std::memory_order_release);
  }
  ++job_number_;
  for (int thread = 1; thread < threads; ++thread) {
    slots_[thread].waiter.wake();
  }
  work(0);
  slots_[0].waiter.wait_until([&] { return unfinished_ == 0; }, threads > plan_.concurrency);
  if (failure_) {
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::work(int thread) {
  const int threads = job_threads_.load(std::memory_order_relaxed);
  int finished = 0;
  for (int distance = 0; distance < threads; ++distance) {
    std::atomic<Range>& share = slots_[(thread + distance) % threads].share;
    while (const std::optional<int> task = take(share, distance == 0)) {
      try {
        job_.call(job_.context, *task, thread);
      } catch (...) {
        const std::scoped_lock lock(failure_mutex_);
        failure_ = std::current_exception();
      }
      ++finished;
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished && thread != 0) {
    slots_[0].waiter.wake();
  }
}

void ThreadPool::serve(int thread) {
  const ScopedAffinity affinity(plan_.cpus[thread]);
  std::uint64_t last_job = 0;
  const auto wanted = [&] {
    return stopping_ || (job_number_ != last_job && thread < job_threads_);
  };
  while (!stopping_) {
    slots_[thread].waiter.wait_until(wanted,
                                     std::max(thread + 1, +job_threads_) > plan_.concurrency);
    last_job = job_number_;
    work(thread);
  }
}

}  // namespace kamerton::cpu
