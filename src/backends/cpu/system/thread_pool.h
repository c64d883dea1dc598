#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "backends/cpu/system/thread_plan.h"

namespace kamerton::cpu {

/// Persistent workers that share numbered tasks with the calling thread.
///
/// Each thread starts on a contiguous share, which keeps its memory streams unbroken, and then
/// takes from the ends of the others'. A job ends when its tasks are done, not when every thread
/// has turned up, so a thread that has no CPU holds nobody back. Waiting threads spin briefly and
/// then sleep.
class ThreadPool {
 public:
  /// Throws ResourceError if the system refuses a thread.
  explicit ThreadPool(ThreadPlan plan);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  [[nodiscard]] const ThreadPlan& plan() const { return plan_; }

  /// Calls `function(task, thread)` once for each task below `tasks`, on about `threads` threads.
  /// `thread` is below `plan().threads()`, and no two calls at once have the same. Rethrows one of
  /// the tasks' exceptions. One thread at a time may call it.
  template <typename Function>
  void run(int threads, int tasks, const Function& function) {
    const auto call = [](const void* context, int task, int thread) {
      (*static_cast<const Function*>(context))(task, thread);
    };
    run_job(threads, tasks, {call, &function});
  }

 private:
  /// Keeps data that different threads write out of each other's prefetched line pairs.
  static constexpr int separation = 128;

  struct Job {
    void (*call)(const void* context, int task, int thread) = nullptr;
    const void* context = nullptr;
  };

  struct Range {
    std::int32_t first;
    std::int32_t end;
  };

  /// Where one thread waits for a condition that another makes true.
  class Waiter {
   public:
    void wait_until(const auto& ready, bool crowded);
    void wake();

   private:
    std::atomic<bool> asleep_ = false;
    std::mutex mutex_;
    std::condition_variable condition_;
  };

  struct Slot {
    alignas(separation) std::atomic<Range> share{Range{0, 0}};
    alignas(separation) Waiter waiter;
  };

  void run_job(int threads, int tasks, Job job);
  void work(int thread);
  void serve(int thread);
  void stop();

  ThreadPlan plan_;
  std::vector<Slot> slots_;
  std::vector<std::thread> workers_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;

  /// Read only by a thread that holds an unfinished task, so it cannot change meanwhile.
  alignas(separation) Job job_;
  std::atomic<int> job_threads_ = 0;
  std::atomic<std::uint64_t> job_number_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(separation) std::atomic<int> unfinished_ = 0;
};

}  // namespace kamerton::cpu
