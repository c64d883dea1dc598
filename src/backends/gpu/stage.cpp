#include "backends/gpu/stage.h"

#include <chrono>
#include <mutex>
#include <optional>

#include "backends/gpu/expert_cache.h"
#include "backends/gpu/pacer.h"
#include "backends/gpu/selector.h"
#include "base/error.h"
#include "base/log.h"
#include "base/overloaded.h"

namespace kamerton::gpu {
namespace {

/// A stage's ops, with everything that they use.
struct Plan {
  struct Entry {
    std::unique_ptr<Operation> operation;  ///< Null if the op is absent.
    Selector* selector = nullptr;          ///< The same, if it is a Select op.
    bool runs_on_outputs = false;
  };

  Plan(Context& context, Queue* queue, const Program& program, OpRange ops,
       const StageOptions& options)
      : resources(context, queue, program, options),
        matrices(resources),
        hosted(resources, options.cached.empty() ? 0 : options.expert_slots) {
    KAMERTON_ASSERT(options.streamed.empty() || options.cached.empty());
    const CacheLayout layout = stage_layout(program, ops, options);
    resources.allocate_cache(layout);
    entries.resize(ops.end - ops.begin);
    int vocabulary = 0;
    for (const int index : present_ops(ops, options)) {
      Entry& entry = entries[index - ops.begin];
      entry.runs_on_outputs = program.runs_on_outputs(index);
      const int part = layout.part_of(index);
      const bool on_host = options.is_streamed(index) || options.is_cached(index);
      const Workshop shop{resources, on_host ? hosted : matrices,
                          entry.runs_on_outputs ? options.limits.outputs : options.limits.rows,
                          part >= 0 ? resources.cache_part(part) : std::span<const Slots>(),
                          entry.runs_on_outputs};
      const auto prepare_select = [&](const SelectOp& op) -> std::unique_ptr<Operation> {
        auto made = std::make_unique<Selector>(resources, op);
        entry.selector = made.get();
        vocabulary = made->vocabulary();
        return made;
      };
      // `find_obstacle` keeps it off the device.
      const auto refuse = [](const NgramOp& /*op*/) -> std::unique_ptr<Operation> {
        throw UnsupportedError("{} cannot run on this device", NgramOp::name);
      };
      entry.operation = std::visit(
          Overloaded{prepare_select, refuse, [&](const auto& op) { return prepare(shop, op); }},
          program.ops[index]);
    }
    batches.emplace(resources, vocabulary);
    resources.allocate_scratch();
  }

  Resources resources;
  MatrixStore matrices;
  MatrixStore hosted;  ///< Of the streamed ops, or else of the cached ones.
  std::vector<Entry> entries;
  std::optional<BatchSender> batches;
};

class GpuStage final : public Stage {
 public:
  GpuStage(Context& context, const Program& program, OpRange ops, const StageOptions& options)
      : Stage(ops),
        queue_(context),
        plan_(context, &queue_, program, ops, options),
        pacer_(program, ops, context.traits().integrated) {
    for (const int index : options.cached.empty() ? options.streamed : options.cached) {
      pacer_.send_over_bus(index);
    }
    queue_.finish();
  }

  /// After a failed step, commands may still name the plan's host memory.
  ~GpuStage() override {
    queue_.drain();
    report_hits();
  }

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

  [[nodiscard]] int queue_depth() const override { return 1; }

  void submit(const Batch& batch, OpRange part) override {
    enqueue(batch, part, [](int /*index*/) {});
  }

  std::span<const Prediction> wait() override {
    const std::scoped_lock lock(mutex_);
    queue_.finish();
    return selector_ != nullptr ? selector_->predictions(outputs_) : std::span<const Prediction>();
  }

  void accept(const Segment& kept) override {
    const std::scoped_lock lock(mutex_);
    for (const Plan::Entry& entry : plan_.entries) {
      if (entry.operation) {
        entry.operation->accept(queue_, kept);
      }
    }
    queue_.flush();
  }

  std::span<const Prediction> profile(const Batch& batch, OpRange part,
                                      std::span<double> seconds) override {
    using Clock = std::chrono::steady_clock;
    Clock::time_point start = Clock::now();
    enqueue(batch, part, [&](int index) {
      queue_.finish();
      const Clock::time_point end = Clock::now();
      seconds[index - part.begin] += std::chrono::duration<double>(end - start).count();
      start = end;
    });
    return wait();
  }

  void copy_slots(CacheGroup group, std::span<const SlotCopy> copies) override {
    const std::scoped_lock lock(mutex_);
    for (const auto& [from, to] : copies) {
      for (const Slots& slots : plan_.resources.cache_group(group)) {
        queue_.copy(*slots.buffer, from * slots.bytes, to * slots.bytes, slots.bytes);
      }
    }
    queue_.finish();
  }

  void export_slot(CacheSlot slot, std::span<std::byte> bytes) override {
    transfer(&Queue::read, slot, bytes);
  }

  void import_slot(CacheSlot slot, std::span<const std::byte> bytes) override {
    transfer(&Queue::write, slot, bytes);
  }

 private:
  void report_hits() {
    try {
      if (const std::string hits = plan_.hosted.slots() > 0 ? describe_hits(plan_.resources) : "";
          !hits.empty()) {
        log::info("{}: {}", plan_.resources.context().traits().name, hits);
      }
    } catch (const std::exception& error) {
      log::debug("the hit rate of experts is lost: {}", error.what());
    }
  }

  void enqueue(const Batch& batch, OpRange part, const auto& after_each) {
    KAMERTON_ASSERT(ops().begin <= part.begin && part.end <= ops().end);
    const std::scoped_lock lock(mutex_);
    const DeviceBatch sent = plan_.batches->send(queue_, batch);
    outputs_ = batch.outputs.size();
    selector_ = nullptr;
    pacer_.start(batch);
    for (int index = part.begin; index < part.end; ++index) {
      const auto& [operation, selector, runs_on_outputs] = plan_.entries[index - ops().begin];
      const int rows = runs_on_outputs ? static_cast<int>(outputs_) : batch.rows();
      if (operation && rows > 0) {
        if (pacer_.cuts_before(index, rows)) {
          queue_.flush();
        }
        operation->enqueue(queue_, sent, rows);
      }
      selector_ = selector;
      after_each(index);
    }
    if (selector_ != nullptr) {
      selector_->request_results(queue_, batch);
    }
    queue_.flush();
  }

  /// The device holds every part in the device-neutral layout.
  template <typename Bytes>
  void transfer(void (Queue::*direction)(const Buffer&, std::size_t, Bytes), CacheSlot slot,
                Bytes host) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [buffer, bytes, offset] : plan_.resources.cache_group(slot.group)) {
      KAMERTON_ASSERT(offset + bytes <= host.size());
      (queue_.*direction)(*buffer, slot.id * bytes, host.subspan(offset, bytes));
    }
    queue_.finish();
  }

  std::mutex mutex_;  ///< There is one queue, so exports and imports run between batches.
  Queue queue_;
  Plan plan_;
  Pacer pacer_;
  std::size_t outputs_ = 0;       ///< Of the batch in flight.
  Selector* selector_ = nullptr;  ///< The last op that it runs, if that is a Select op.
};

}  // namespace

MemoryUse estimate_stage(Context& context, const Program& program, OpRange ops,
                         const StageOptions& options) {
  return Plan(context, nullptr, program, ops, options).resources.use();
}

std::unique_ptr<Stage> make_stage(Context& context, const Program& program, OpRange ops,
                                  const StageOptions& options) {
  context.prepare_kernels(Plan(context, nullptr, program, ops, options).resources.wanted_kernels());
  return std::make_unique<GpuStage>(context, program, ops, options);
}

}  // namespace kamerton::gpu
