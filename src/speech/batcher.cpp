#include "speech/batcher.h"

#include <algorithm>
#include <utility>

namespace kamerton::speech {

bool Batcher::run(std::span<Task* const> tasks, const std::function<bool()>& cancelled) {
  Call call{tasks, cancelled};
  std::unique_lock lock(mutex_);
  arrivals_.push_back(&call);
  changed_.wait(lock, [&] { return call.may_return || !has_leader_; });
  if (!call.may_return) {
    lead(call, lock);
  }
  if (call.error) {
    std::rethrow_exception(call.error);
  }
  return !call.cancelled;
}

void Batcher::lead(const Call& own, std::unique_lock<std::mutex>& lock) {
  has_leader_ = true;
  while (!own.may_return) {
    running_.insert(running_.end(), arrivals_.begin(), arrivals_.end());
    arrivals_.clear();
    lock.unlock();
    step();
    lock.lock();
    if (std::erase_if(running_, [](Call* call) { return call->may_return = call->released; }) > 0) {
      changed_.notify_all();
    }
  }
  has_leader_ = false;
}

void Batcher::step() {
  for (Call* call : running_) {
    const bool starts = !std::exchange(call->started, true);
    serve(*call, [&](Task& task) {
      call->cancelled = call->cancelled || (call->is_cancelled && call->is_cancelled());
      if (starts && !call->cancelled) {
        task.start(engine_);
      }
    });
  }
  std::span<const Output> outputs;
  std::exception_ptr failure;
  try {
    outputs = engine_.step();
  } catch (...) {
    failure = std::current_exception();
  }
  for (Call* call : running_) {
    serve(*call, [&](Task& task) {
      if (failure) {
        std::rethrow_exception(failure);
      }
      if (!task.done()) {
        task.advance(engine_, outputs);
      }
    });
  }
}

void Batcher::serve(Call& call, const std::function<void(Task&)>& work) {
  if (call.released) {
    return;
  }
  try {
    for (Task* task : call.tasks) {
      work(*task);
    }
  } catch (...) {
    call.error = std::current_exception();
  }
  call.released = call.error || call.cancelled || std::ranges::all_of(call.tasks, &Task::done);
  for (Task* task : call.released ? call.tasks : std::span<Task* const>()) {
    task->release(engine_);
  }
}

}  // namespace kamerton::speech
