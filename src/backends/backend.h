#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backends/energy_meter.h"
#include "program/batch.h"
#include "program/program.h"
#include "tuning/choices.h"

namespace kamerton {

struct CacheFormats {
  WeightFormat keys = WeightFormat::f16;  ///< f16, q8_0 or q4_0.
  WeightFormat values = WeightFormat::f16;
};

/// The most that any batch will ask of a stage, which allocates for it once.
struct StageLimits {
  int rows = 0;
  int segments = 0;
  int outputs = 0;
  int context = 0;      ///< Positions in one sequence.
  int pages = 0;        ///< Page ids are below this.
  int adjustments = 0;  ///< Summed over a batch's outputs.
  int states = 0;       ///< State ids are below this.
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

  [[nodiscard]] bool is_absent(int op) const;
  [[nodiscard]] bool is_streamed(int op) const;
};

struct MemoryUse {
  std::uint64_t weights = 0;
  std::uint64_t cache = 0;
  std::uint64_t scratch = 0;

  [[nodiscard]] std::uint64_t total() const { return weights + cache + scratch; }
};

/// A run of ops made ready on one device, with its weights, activations and cache pages. One thread
/// at a time may use it. Its calls return when their work is done, and `run` allocates no memory
/// for tensors, caches or results.
///
/// Exports and imports are the exception: a second thread may make them, one at a time, while the
/// first runs batches. Nothing else may write that page or state meanwhile, or read it during an
/// import.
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

  /// Runs a part of the stage's ops, skipping absent ones, on a batch within the limits.
  /// Activations last from one call to the next. A part that ends in Select returns one prediction
  /// per output, valid until the next call; any other returns none.
  virtual std::span<const Prediction> run(const Batch& batch, OpRange part) = 0;
  /// Does what `run` does, but one op at a time, and adds op i's time to seconds[i - part.begin].
  virtual std::span<const Prediction> profile(const Batch& batch, OpRange part,
                                              std::span<double> seconds) = 0;
  std::span<const Prediction> run(const Batch& batch) { return run(batch, ops_); }
  std::span<const Prediction> profile(const Batch& batch, std::span<double> seconds) {
    return profile(batch, ops_, seconds);
  }

  virtual void copy_page(PageId from, PageId to) = 0;
  /// A page in the device-neutral layout that `portable_page_bytes` describes.
  virtual void export_page(PageId page, std::span<std::byte> bytes) = 0;
  virtual void import_page(PageId page, std::span<const std::byte> bytes) = 0;

  virtual void copy_state(StateId from, StateId to) = 0;
  /// A state in the device-neutral layout that `portable_state_bytes` describes.
  virtual void export_state(StateId state, std::span<std::byte> bytes) = 0;
  virtual void import_state(StateId state, std::span<const std::byte> bytes) = 0;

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
  /// Null if the device's power cannot be read.
  [[nodiscard]] virtual std::unique_ptr<EnergyMeter> open_energy_meter() const { return nullptr; }
  /// Takes well under a second.
  [[nodiscard]] virtual DeviceRates measure_rates(const StageOptions& options) const = 0;

  /// What `compile` would allocate on this device, without allocating it.
  [[nodiscard]] virtual MemoryUse estimate(const Program& program, OpRange ops,
                                           const StageOptions& options) const = 0;

  /// Prepares ops of a valid program, which must outlive the stage. Throws UnsupportedError for a
  /// shape or cache format that the device cannot run, and ResourceError if memory runs out.
  [[nodiscard]] virtual std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                                       const StageOptions& options) const = 0;
};

/// The size of a page in the device-neutral layout. For each Attention op in order, but for
/// those that share an earlier one's cache, it holds the keys, then the values, each as
/// [kv head][page_tokens][head_width] in its format's GGUF blocks.
std::size_t portable_page_bytes(std::span<const Op> ops, CacheFormats cache);

/// Zeroes what such a page holds past its first `tokens`, which may be left from another sequence.
void clear_page_tail(std::span<const Op> ops, CacheFormats cache, int tokens,
                     std::span<std::byte> page);

/// The size of a state in the device-neutral layout: that of each recurrent op in order, as ops.h
/// gives it.
std::size_t portable_state_bytes(std::span<const Op> ops);

/// The indices of the ops that are not absent.
std::vector<int> present_ops(OpRange ops, const StageOptions& options);

/// The sizes of a stage's pages and states, which leave out its absent ops.
std::size_t portable_page_bytes(const Program& program, OpRange ops, const StageOptions& options);
std::size_t portable_state_bytes(const Program& program, OpRange ops, const StageOptions& options);

/// Throws UnsupportedError unless the formats are cache formats whose blocks tile every head.
void check_cache_formats(std::span<const Op> ops, CacheFormats cache);

/// How many rows a stage must hold of an activation.
int activation_rows(const Activation& activation, const StageLimits& limits);

}  // namespace kamerton
