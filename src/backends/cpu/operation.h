#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/system/thread_pool.h"
#include "base/arithmetic.h"

namespace kamerton::cpu {

/// A stage's options, resolved for this machine.
struct Settings {
  Kernels kernels;
  ThreadPlan threads;
  /// For generation, if it runs on other CPUs than `threads` do.
  std::optional<ThreadPlan> decode_threads;
  StageLimits limits;
  int task_tokens = 0;     ///< The most tokens that one band is multiplied by at a time.
  int task_bands = 0;      ///< The most bands that share a pass over a large batch.
  int prefetch_bytes = 0;  ///< See ProductTask.
  int large_tokens = 0;    ///< The fewest tokens for Kernels::large_product.

  [[nodiscard]] const ThreadPlan& plan(bool generating) const {
    return generating && decode_threads ? *decode_threads : threads;
  }
  [[nodiscard]] int most_threads() const {
    return std::max(plan(true).threads(), threads.threads());
  }
};

/// An array's place in scratch memory.
template <typename Element>
struct ScratchArray {
  std::size_t offset = 0;

  [[nodiscard]] Element* in(std::byte* scratch) const {
    return reinterpret_cast<Element*>(scratch + offset);
  }
};

/// Lays arrays out in scratch memory, each on its own cache lines.
class ScratchLayout {
 public:
  template <typename Element>
  ScratchArray<Element> add(std::size_t count) {
    const ScratchArray<Element> array{bytes_};
    bytes_ += round_up(count * sizeof(Element), cache_line_bytes);
    return array;
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  std::size_t bytes_ = 0;
};

/// An activation's rows.
struct Rows {
  float* first = nullptr;
  int width = 0;

  [[nodiscard]] float* operator[](int row) const {
    return first + static_cast<std::size_t>(row) * width;
  }
};

/// What an operation runs on.
struct Context {
  const Batch& batch;
  int rows;  ///< Of the batch, or of its outputs after KeepOutputs.
  std::span<const Rows> activations;
  ThreadPool& pool;
  int threads;
  std::byte* shared_scratch;
  std::byte* thread_scratch;
  std::size_t thread_scratch_bytes;
  /// The segment of each of the `rows`, if the batch uses adapters. Otherwise it is empty.
  std::span<const Segment* const> adapted_rows;

  /// The same, for other segments of the same rows.
  [[nodiscard]] Context with(const Batch& other) const {
    return {other,          rows,           activations,          pool,        threads,
            shared_scratch, thread_scratch, thread_scratch_bytes, adapted_rows};
  }

  /// Calls `function(task, scratch)` for each task in parallel, with its thread's own scratch.
  template <typename Function>
  void for_each(int tasks, const Function& function) const {
    pool.run(threads, tasks, [&](int task, int thread) {
      function(task, thread_scratch + thread * thread_scratch_bytes);
    });
  }
};

/// The same context, with one thread for work that would be done sooner than others could be told
/// of it. Each row has `width` floats.
inline Context with_threads_for(Context context, int width) {
  constexpr int least_shared_floats = 8192;
  context.threads = context.rows < divide_up(least_shared_floats, width) ? 1 : context.threads;
  return context;
}

/// Null if there are none.
inline const float* floats_from(const std::vector<float>& values, int first = 0) {
  return values.empty() ? nullptr : &values[first];
}

/// The row, or if there is a norm, its result in `scratch`.
inline const float* normalized(const Kernels& kernels, const std::optional<RmsNorm>& norm,
                               const float* row, float* scratch) {
  if (!norm) {
    return row;
  }
  kernels.normalize(row, norm->weight.data(), norm->epsilon, static_cast<int>(norm->weight.size()),
                    scratch);
  return scratch;
}

/// One op, ready to run. Making one is cheap: it only says what memory it will need.
class Operation {
 public:
  Operation() = default;
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  virtual void run(const Context& context) = 0;

  /// Scratch is shared by all the operations of a stage, so nothing in it outlives a run.
  [[nodiscard]] std::size_t shared_scratch_bytes() const { return shared_.bytes(); }
  [[nodiscard]] std::size_t thread_scratch_bytes() const { return per_thread_.bytes(); }

 protected:
  ScratchLayout& shared() { return shared_; }
  ScratchLayout& per_thread() { return per_thread_; }

 private:
  ScratchLayout shared_;
  ScratchLayout per_thread_;
};

}  // namespace kamerton::cpu
