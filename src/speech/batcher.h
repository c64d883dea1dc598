#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include "engine/engine.h"

namespace kamerton::speech {

/// Work that takes some of the engine's steps, beside other tasks. Its functions are called on
/// whichever thread has the engine.
class Task {
 public:
  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  /// Submits its first tokens.
  virtual void start(Engine& engine) = 0;
  /// Takes its own of a batch's outputs, if there are any, and submits what comes next.
  virtual void advance(Engine& engine, std::span<const Output> outputs) = 0;
  [[nodiscard]] virtual bool done() const = 0;
  /// Gives back all that it has in the engine, whether or not it is done or has started.
  virtual void release(Engine& engine) = 0;
};

/// Lets the threads of several recordings share an engine, so that their tasks run in the same
/// batches. It has no thread of its own: one of those that wait steps the engine for them all, and
/// when its own tasks are done another takes over. A lone recording thus never changes threads.
class Batcher {
 public:
  explicit Batcher(Engine& engine) : engine_(engine) {}

  /// Returns true when the tasks are done, or false as soon as `cancelled` is true. That is asked
  /// before every step, on any thread that is in this function. Throws what a task or a device
  /// throws.
  bool run(std::span<Task* const> tasks, const std::function<bool()>& cancelled = {});
  bool run(Task& task, const std::function<bool()>& cancelled = {}) {
    Task* const only = &task;
    return run({&only, 1}, cancelled);
  }

 private:
  /// One call of `run`.
  struct Call {
    std::span<Task* const> tasks;
    const std::function<bool()>& is_cancelled;
    bool started = false;
    bool cancelled = false;
    std::exception_ptr error;
    bool released = false;
    bool may_return = false;  ///< Guarded by the mutex.
  };

  void lead(const Call& own, std::unique_lock<std::mutex>& lock);
  void step();
  /// Applies `work` to each of a call's tasks, and releases them if that ends the call.
  void serve(Call& call, const std::function<void(Task&)>& work);

  Engine& engine_;
  std::vector<Call*> running_;  ///< For the thread that has the engine.

  std::mutex mutex_;  ///< Guards the rest.
  std::condition_variable changed_;
  std::vector<Call*> arrivals_;
  bool has_leader_ = false;
};

}  // namespace kamerton::speech
