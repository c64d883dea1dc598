#include "backends/opencl/stage.h"

#include <chrono>
#include <mutex>
#include <optional>

#include "backends/opencl/selector.h"
#include "base/error.h"
#include "base/overloaded.h"

namespace kamerton::opencl {
namespace {

/// A stage's ops, with everything that they use.
struct Plan {
  struct Entry {
    std::unique_ptr<Operation> operation;  ///< Null if the op is absent.
    bool runs_on_outputs = false;
  };

  Plan(Context& context, Queue* queue, const Program& program, OpRange ops,
       const StageOptions& options)
      : resources(context, queue, program, options), matrices(resources) {
    check_cache_formats(program.slice(ops), options.cache);
    entries.resize(ops.end - ops.begin);
    for (const int index : present_ops(ops, options)) {
      Entry& entry = entries[index - ops.begin];
      entry.runs_on_outputs = program.runs_on_outputs(index);
      const Workshop shop{resources, matrices,
                          entry.runs_on_outputs ? options.limits.outputs : options.limits.rows};
      const auto prepare_select = [&](const SelectOp& op) -> std::unique_ptr<Operation> {
        auto made = std::make_unique<Selector>(resources, op);
        selector = made.get();
        return made;
      };
      entry.operation =
          std::visit(Overloaded{prepare_select, [&](const auto& op) { return prepare(shop, op); }},
                     program.ops[index]);
    }
    steps.emplace(resources, selector != nullptr ? selector->vocabulary() : 0);
    resources.allocate_scratch();
  }

  Resources resources;
  MatrixStore matrices;
  std::vector<Entry> entries;
  Selector* selector = nullptr;
  std::optional<StepWriter> steps;
};

class OpenClStage final : public Stage {
 public:
  OpenClStage(Context& context, const Program& program, OpRange ops, const StageOptions& options)
      : Stage(ops), queue_(context), plan_(context, &queue_, program, ops, options) {
    queue_.finish();
  }

  /// After a failed step, commands may still name the plan's host memory.
  ~OpenClStage() override { queue_.drain(); }

  void write(ActivationId activation, std::span<const float> rows) override {
    const std::scoped_lock lock(mutex_);
    queue_.write(plan_.resources.activation(activation), 0, std::as_bytes(rows));
    queue_.finish();
  }

  void read(ActivationId activation, std::span<float> rows) override {
    const std::scoped_lock lock(mutex_);
    queue_.read(plan_.resources.activation(activation), 0, std::as_writable_bytes(rows));
    queue_.finish();
  }

  std::span<const Prediction> run(const Batch& batch, OpRange part) override {
    return run_ops(batch, part, [](int /*index*/) {});
  }

  std::span<const Prediction> profile(const Batch& batch, OpRange part,
                                      std::span<double> seconds) override {
    using Clock = std::chrono::steady_clock;
    Clock::time_point start = Clock::now();
    return run_ops(batch, part, [&](int index) {
      queue_.finish();
      const Clock::time_point end = Clock::now();
      seconds[index - part.begin] += std::chrono::duration<double>(end - start).count();
      start = end;
    });
  }

  void copy_page(PageId from, PageId to) override { copy_slot(plan_.resources.pages(), from, to); }

  void export_page(PageId page, std::span<std::byte> bytes) override {
    transfer(&Queue::read, plan_.resources.pages(), page, bytes);
  }

  void import_page(PageId page, std::span<const std::byte> bytes) override {
    transfer(&Queue::write, plan_.resources.pages(), page, bytes);
  }

  void copy_state(StateId from, StateId to) override {
    copy_slot(plan_.resources.states(), from, to);
  }

  void export_state(StateId state, std::span<std::byte> bytes) override {
    transfer(&Queue::read, plan_.resources.states(), state, bytes);
  }

  void import_state(StateId state, std::span<const std::byte> bytes) override {
    transfer(&Queue::write, plan_.resources.states(), state, bytes);
  }

 private:
  std::span<const Prediction> run_ops(const Batch& batch, OpRange part, const auto& after_each) {
    KAMERTON_ASSERT(ops().begin <= part.begin && part.end <= ops().end);
    const std::scoped_lock lock(mutex_);
    const Step step = plan_.steps->write(queue_, batch);
    for (int index = part.begin; index < part.end; ++index) {
      const auto& [operation, runs_on_outputs] = plan_.entries[index - ops().begin];
      const int rows = runs_on_outputs ? static_cast<int>(batch.outputs.size()) : batch.rows();
      if (operation && rows > 0) {
        operation->enqueue(queue_, step, rows);
      }
      after_each(index);
    }
    if (plan_.selector != nullptr && part.end == ops().end) {
      return plan_.selector->collect(queue_, batch);
    }
    queue_.finish();
    return {};
  }

  void copy_slot(std::span<const Slots> parts, int from, int to) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [buffer, bytes] : from != to ? parts : std::span<const Slots>()) {
      queue_.copy(*buffer, from * bytes, to * bytes, bytes);
    }
    queue_.finish();
  }

  /// The device holds pages and states in the device-neutral layouts, an op's part to a buffer.
  template <typename Bytes>
  void transfer(void (Queue::*direction)(const Buffer&, std::size_t, Bytes),
                std::span<const Slots> parts, int slot, Bytes host) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [buffer, bytes] : parts) {
      KAMERTON_ASSERT(bytes <= host.size());
      (queue_.*direction)(*buffer, slot * bytes, host.first(bytes));
      host = host.subspan(bytes);
    }
    queue_.finish();
  }

  std::mutex mutex_;  ///< There is one queue, so exports and imports run between steps.
  Queue queue_;
  Plan plan_;
};

}  // namespace

MemoryUse estimate_stage(Context& context, const Program& program, OpRange ops,
                         const StageOptions& options) {
  return Plan(context, nullptr, program, ops, options).resources.use();
}

std::unique_ptr<Stage> make_stage(Context& context, const Program& program, OpRange ops,
                                  const StageOptions& options) {
  return std::make_unique<OpenClStage>(context, program, ops, options);
}

}  // namespace kamerton::opencl
