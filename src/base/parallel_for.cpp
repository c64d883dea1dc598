#include "base/parallel_for.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace kamerton {

void parallel_for(int count, int threads, const std::function<void(int)>& body) {
  std::atomic<int> next = 0;
  const auto work = [&] {
    for (int index = next++; index < count; index = next++) {
      body(index);
    }
  };
  std::vector<std::future<void>> workers;
  for (int worker = 1; worker < std::min(threads, count); ++worker) {
    // If the system refuses a thread, the others take its share.
    workers.push_back(std::async(std::launch::async | std::launch::deferred, work));
  }
  work();
  for (std::future<void>& worker : workers) {
    worker.get();
  }
}

}  // namespace kamerton
