#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/energy_meter.h"
#include "program/batch.h"
#include "program/cache_layout.h"
#include "tuning/choices.h"

namespace kamerton {

/// The most that any batch will ask of a stage, which allocates for it once.
struct StageLimits {
  int rows = 0;
  int segments = 0;
  int outputs = 0;
  int context = 0;       ///< Positions in one sequence.
  int pages = 0;         ///< Page ids are below this.
  int adjustments = 0;   ///< Summed over a batch's outputs.
  int states = 0;        ///< State ids are below this.
  int window_pages = 0;  ///< The same, for the windowed group's pages.
  bool drafts = false;   ///< Segments may be tentative.
  /// The length of a segment's scales: Program::adapters, or 0 if no batch will use any.
  int adapters = 0;

  [[nodiscard]] int slots(CacheGroup group) const {
    return ByGroup<int>{pages, window_pages, states}[group];
  }
};

struct ThreadOptions {
  int decode = 0;         ///< Threads for generation; 0 lets the back end choose.
  int prefill = 0;        ///< Threads for larger batches; 0 means `decode`, or its own choice.
  std::vector<int> cpus;  ///< The CPUs to run on; empty means any.
  bool strict = false;    ///< Pin each thread to one of them.

  [[nodiscard]] bool any_given() const {
    return decode > 0 || prefill > 0 || !cpus.empty() || strict;
  }
};

struct StageOptions {
  StageLimits limits;
  CacheFormats cache;
  ThreadOptions threads;
  /// Weights must not depend on the mapped file once the stage is built (--no-mmap).
  bool copy_weights = false;
  /// Keep host memory out of swap (--mlock).
  bool lock_memory = false;
  Picks picks;
  /// Sorted indices of ops in the stage's range that it never runs. They take no memory, and have
  /// no part in its pages or states.
  std::vector<int> absent;
  /// Sorted indices of Linear and Experts ops whose matrices stay in host memory (the mapped file,
  /// unless `copy_weights`), and are sent to the device each time they run. Empty unless
  /// DeviceInfo::streams_weights.
  std::vector<int> streamed;
  /// Sorted indices of Experts ops of which the device keeps only the `expert_slots` experts that
  /// were used last. A GPU has the others in pinned host memory, and the CPU in the mapped file.
  /// Results do not depend on what is kept. Empty unless DeviceInfo::caches_experts, or if any op
  /// is streamed.
  std::vector<int> cached;
  int expert_slots = 0;

  [[nodiscard]] bool is_absent(int op) const;
  [[nodiscard]] bool is_streamed(int op) const;
  [[nodiscard]] bool is_cached(int op) const;
};

struct MemoryUse {
  std::uint64_t weights = 0;
  std::uint64_t cache = 0;
  std::uint64_t scratch = 0;
  std::uint64_t experts = 0;  ///< The slots of StageOptions::cached.
  std::uint64_t pinned = 0;   ///< In the host's memory, so no part of the total.

  [[nodiscard]] std::uint64_t total() const { return weights + cache + scratch + experts; }
};

/// A run of ops made ready on one device, with its weights, activations and cache. One thread at a
/// time may use it, and its work is done in the order given. A batch allocates no memory for
/// tensors or caches.
///
/// Exports and imports are the exception: a second thread may make them, one at a time, while the
/// first runs batches. Nothing else may write that slot meanwhile, or read it during an import.
class Stage {
 public:
  explicit Stage(OpRange ops) : ops_(ops) {}
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  virtual ~Stage() = default;

  [[nodiscard]] OpRange ops() const { return ops_; }

  /// Sets the first rows of an activation that the stage's ops use.
  virtual void write(ActivationId activation, std::span<const float> rows) = 0;
  /// Fetches the first rows of an activation that the stage's ops use.
  virtual void read(ActivationId activation, std::span<float> rows) = 0;

  /// How many batches can be in flight, from `submit` to `wait`, while the caller does other work.
  /// With 0, `submit` returns only when the work is done, and `wait` must follow it.
  [[nodiscard]] virtual int queue_depth() const { return 0; }
  /// Starts a part of the stage's ops, skipping absent ones, on a batch within the limits. What the
  /// batch views must last until its `wait`. Activations last from one batch to the next.
  virtual void submit(const Batch& batch, OpRange part) = 0;
  /// Finishes the oldest batch in flight. A part that ends in Select returns one prediction per
  /// output, valid until the next `submit`; any other returns none.
  virtual std::span<const Prediction> wait() = 0;

  /// Advances a recurrent state over the first rows of a tentative segment. `kept` is that segment
  /// with fewer rows, or as many, and needs no pages. Call it after the batch's `wait`, and before
  /// the next decode batch. It may overwrite activations, and return before the work is done.
  virtual void accept(const Segment& kept) = 0;

  // These need the stage to have no batch in flight.

  std::span<const Prediction> run(const Batch& batch, OpRange part) {
    submit(batch, part);
    return wait();
  }
  std::span<const Prediction> run(const Batch& batch) { return run(batch, ops_); }
  /// Does what `run` does, but one op at a time, and adds op i's time to seconds[i - part.begin].
  virtual std::span<const Prediction> profile(const Batch& batch, OpRange part,
                                              std::span<double> seconds) = 0;
  std::span<const Prediction> profile(const Batch& batch, std::span<double> seconds) {
    return profile(batch, ops_, seconds);
  }

  // These return when they are done.

  /// No slot may be both read and written.
  virtual void copy_slots(CacheGroup group, std::span<const SlotCopy> copies) = 0;
  void copy_slot(CacheGroup group, SlotCopy copy) { copy_slots(group, {&copy, 1}); }
  /// `bytes` is a whole slot as CacheLayout describes it. A stage touches only its own ops' parts.
  virtual void export_slot(CacheSlot slot, std::span<std::byte> bytes) = 0;
  virtual void import_slot(CacheSlot slot, std::span<const std::byte> bytes) = 0;

 private:
  OpRange ops_;
};

enum class DeviceKind { reference, cpu, gpu };

struct DeviceInfo {
  std::string name;         ///< "CPU", "CUDA0", "reference".
  std::string backend;      ///< "CPU", "CUDA", "reference".
  std::string description;  ///< The maker's name for the hardware.
  DeviceKind kind = DeviceKind::cpu;
  int default_threads = 0;  ///< What a ThreadOptions count of 0 means; 0 where threads are unused.
  bool streams_weights = false;  ///< It honours StageOptions::streamed.
  /// Its memory is the host's, as on a phone, so what either allocates is lost to the other.
  bool shares_host_memory = false;
  bool caches_experts = false;  ///< It honours StageOptions::cached.
  /// The card's, in 32 lower-case hex digits, whichever API reaches it. Empty if it is unknown.
  std::string uuid;
  /// The tokens in an untuned step, if those of its kind would stall a display. Otherwise 0.
  int usual_step_rows = 0;

  [[nodiscard]] bool is_same_card(const DeviceInfo& other) const {
    return !uuid.empty() && uuid == other.uuid;
  }
};

struct DeviceMemory {
  std::uint64_t free = 0;
  std::uint64_t total = 0;
};

/// Rates that simple loops reach on a device: the ceilings that `bench` compares with.
struct DeviceRates {
  double read_bytes_per_second = 0;
  /// In the unit that prefill uses, counting a multiply-add as two; 0 where not measured.
  double operations_per_second = 0;
};

/// Something that `kamerton doctor` shows.
struct Fact {
  std::string name;
  std::string value;
};

/// One device of one back end. It outlives its stages.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] virtual const DeviceInfo& info() const = 0;
  [[nodiscard]] virtual DeviceMemory memory() const = 0;
  /// The decisions that this device leaves to tuning.
  [[nodiscard]] virtual std::vector<Choice> choices() const = 0;
  /// Whatever decides those besides the description, such as the driver's version. It is cheap.
  [[nodiscard]] virtual std::string fingerprint() const { return {}; }
  [[nodiscard]] virtual std::vector<Fact> facts() const { return {}; }
  /// The time that this process has spent on compiling the device's kernels so far.
  [[nodiscard]] virtual double compiling_seconds() const { return 0; }
  /// Null if the device's power cannot be read.
  [[nodiscard]] virtual std::unique_ptr<EnergyMeter> open_energy_meter() const { return nullptr; }
  /// Takes well under a second.
  [[nodiscard]] virtual DeviceRates measure_rates(const StageOptions& options) const = 0;
  /// How fast it fetches from the host's pinned memory, or 0 if it cannot.
  [[nodiscard]] virtual double bus_bytes_per_second() const { return 0; }
  /// Whether it would have the CPU run some of a cached op's misses.
  [[nodiscard]] virtual bool shares_misses(const Program& /*program*/, const ExpertsOp& /*op*/,
                                           const Picks& /*picks*/) const {
    return false;
  }

  /// Says why, if the device cannot run an op of this program: "its heads are wider than 256".
  [[nodiscard]] virtual std::optional<std::string> why_unsupported(const Program& /*program*/,
                                                                   const Op& /*op*/) const {
    return std::nullopt;
  }

  /// What `compile` would allocate on this device, without allocating it.
  [[nodiscard]] virtual MemoryUse estimate(const Program& program, OpRange ops,
                                           const StageOptions& options) const = 0;

  /// Prepares ops of a valid program, which must outlive the stage. Throws UnsupportedError for an
  /// op or a cache format that the device cannot run, and ResourceError if memory runs out.
  [[nodiscard]] virtual std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                                       const StageOptions& options) const = 0;
};

/// The indices of the ops that are not absent.
std::vector<int> present_ops(OpRange ops, const StageOptions& options);

/// The parts of the cache that a stage holds.
CacheLayout stage_layout(const Program& program, OpRange ops, const StageOptions& options);

/// Throws UnsupportedError unless the device can run each op that is not absent.
void require_support(const Device& device, const Program& program, OpRange ops,
                     const StageOptions& options);

/// How many rows a stage must hold of an activation.
int activation_rows(const Activation& activation, const StageLimits& limits);

}  // namespace kamerton
