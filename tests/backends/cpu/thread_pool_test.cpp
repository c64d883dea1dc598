#include "backends/cpu/system/thread_pool.h"

#include <gmock/gmock.h>

#include <chrono>
#include <latch>

#include "base/error.h"

namespace kamerton::cpu {
namespace {

using testing::Each;
using testing::ElementsAre;

ThreadPlan plan_for(const ThreadOptions& options) {
  return plan_threads(options, read_topology(allowed_cpus()));
}

TEST(ThreadPool, RunsEachTaskOnceWithAThreadNumberOfItsOwn) {
  constexpr int most_threads = 9;
  ThreadPool pool(plan_for({.decode = most_threads}));
  std::vector<std::atomic<int>> busy(most_threads);
  std::atomic<int> clashes = 0;
  for (int job = 0; job < 3000; ++job) {
    std::vector<int> runs(job % 41);
    pool.run(1 + job % most_threads, job % 41, [&](int task, int thread) {
      clashes += busy.at(thread)++;
      ++runs.at(task);
      --busy.at(thread);
    });
    ASSERT_THAT(runs, Each(1)) << "job " << job;
  }
  EXPECT_EQ(clashes, 0);
}

TEST(ThreadPool, WakesWorkersThatHaveFallenAsleep) {
  ThreadPool pool(plan_for({.decode = 4}));
  for (int job = 0; job < 5; ++job) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    // No task ends until every thread holds one.
    std::latch arrivals(4);
    std::vector<int> tasks_run(4);
    pool.run(4, 4, [&](int /*task*/, int thread) {
      arrivals.arrive_and_wait();
      ++tasks_run.at(thread);
    });
    EXPECT_THAT(tasks_run, Each(1));
  }
}

TEST(ThreadPool, OthersTakeTheShareOfAThreadThatIsHeldUp) {
  constexpr int tasks = 100;
  ThreadPool pool(plan_for({.decode = 2}));
  std::latch others(tasks - 1);
  std::vector<int> threads(tasks);
  pool.run(2, tasks, [&](int task, int thread) {
    threads.at(task) = thread;
    if (task == 0) {
      others.wait();
    } else {
      others.count_down();
    }
  });
  EXPECT_GE(std::ranges::count(threads, threads.back()), tasks - 1);
}

TEST(ThreadPool, PassesAnErrorToTheCallerAndCarriesOn) {
  ThreadPool pool(plan_for({.decode = 3}));
  const auto fail_late = [](int task, int /*thread*/) {
    if (task == 17) {
      throw ArgumentError("task {}", task);
    }
  };
  EXPECT_THROW(pool.run(3, 20, fail_late), ArgumentError);
  EXPECT_NO_THROW(pool.run(3, 10, fail_late));
}

TEST(ThreadPool, PinsItsWorkers) {
  const int cpu = allowed_cpus().back();
  ThreadPool pool(plan_for({.decode = 2, .cpus = {cpu}}));
  std::latch arrivals(2);
  std::vector<std::vector<int>> allowed(2);
  pool.run(2, 2, [&](int /*task*/, int thread) {
    arrivals.arrive_and_wait();
    allowed.at(thread) = allowed_cpus();
  });
  EXPECT_THAT(allowed[1], ElementsAre(cpu));
}

TEST(ScopedAffinity, GivesTheCallerItsCpusBack) {
  const std::vector<int> before = allowed_cpus();
  {
    const ScopedAffinity affinity({&before.back(), 1});
    EXPECT_THAT(allowed_cpus(), ElementsAre(before.back()));
  }
  EXPECT_EQ(allowed_cpus(), before);
}

}  // namespace
}  // namespace kamerton::cpu
