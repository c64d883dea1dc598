#include "backends/cuda/device.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>

#include "backends/cuda/blas.h"
#include "backends/cuda/diagnosis.h"
#include "backends/cuda/energy.h"
#include "backends/cuda/experts.h"
#include "backends/cuda/kernels/probe.h"
#include "backends/cuda/stage.h"
#include "backends/cuda/support.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton::cuda {
namespace {

/// The best of some runs of `enqueue`, which returns the amount of work it added.
template <typename Function>
double best_rate(Stream& stream, int runs, const Function& enqueue) {
  const Event start = create_event();
  const Event end = create_event();
  double best = 0;
  for (int run = 0; run < runs; ++run) {
    stream.record(start);
    const double work = enqueue();
    stream.record(end);
    stream.synchronize();
    best = std::max(best, work / seconds_between(start, end));
  }
  return best;
}

/// Probes the current device once in a process, since a later probe could meet another model's
/// work.
Slowdowns slowdowns_of(int device) {
  static std::mutex mutex;
  static std::map<int, Slowdowns> known;
  const std::scoped_lock lock(mutex);
  if (!known.contains(device)) {
    known[device] = probe_instructions();
  }
  return known[device];
}

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, const cudaDeviceProp& properties)
      : index_(index),
        info_{.name = "CUDA" + std::to_string(index),
              .backend = "CUDA",
              .description = properties.name,
              .kind = DeviceKind::gpu,
              .streams_weights = true,
              .shares_host_memory = properties.integrated != 0,
              .caches_experts = properties.integrated == 0,
              .uuid = fmt::format("{:02x}",
                                  fmt::join(std::as_bytes(std::span(properties.uuid.bytes)), ""))},
        hardware_{
            .multiprocessors = properties.multiProcessorCount,
            .capability = properties.major * 10 + properties.minor,
            .block_shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin),
            .multiprocessor_shared_bytes = static_cast<int>(properties.sharedMemPerMultiprocessor),
        } {}

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }

  [[nodiscard]] DeviceMemory memory() const override {
    activate();
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "read its free memory");
    return {free, total};
  }

  [[nodiscard]] std::vector<Choice> choices() const override {
    std::vector<Choice> choices = list_choices(activate());
    // Only a caller that lists the choices pays for opening cuBLAS.
    const bool half2 = !hardware_.instructions.f16_mma;
    for (Choice& choice : choices) {
      std::erase_if(choice.candidates, [&](const std::string& name) {
        return (name == "pedantic" || (name == "blas" && !half2)) &&
               name != choice.candidates.front() && !Blas::installed();
      });
    }
    return choices;
  }

  [[nodiscard]] std::string fingerprint() const override {
    const Hardware& hardware = activate();
    return fmt::format("{}; sm_{} code; {}", driver_path(), hardware.architecture,
                       hardware.instructions.list_replacements());
  }

  [[nodiscard]] std::vector<Fact> facts() const override {
    const Hardware& hardware = activate();
    std::vector<Fact> facts = describe_libraries();
    facts.push_back(
        {"kernels", fmt::format("sm_{} code on {} multiprocessors of sm_{}", hardware.architecture,
                                hardware.multiprocessors, hardware.capability)});
    for (std::size_t index = 0; index < instruction_names.size(); ++index) {
      facts.push_back(
          {std::string(instruction_names.at(index)),
           fmt::format("{:.2f}x the time on a healthy card", slowdowns_.factors.at(index))});
    }
    facts.push_back({"throttling", describe_throttling()});
    return facts;
  }

  [[nodiscard]] std::unique_ptr<EnergyMeter> open_energy_meter() const override {
    return cuda::open_energy_meter(index_);
  }

  [[nodiscard]] DeviceRates measure_rates(const StageOptions& options) const override {
    const Settings settings = resolve_settings(activate(), options.picks);
    const std::size_t bytes = std::min<std::size_t>(memory().free / 32 * 16, std::size_t{2} << 30);
    const DeviceBuffer buffer = allocate_device(bytes);
    Stream stream(false, settings.hardware.instructions);
    const auto read = [&] {
      probe_reading(stream, settings.hardware, buffer.get(), bytes);
      return static_cast<double>(bytes);
    };
    const auto multiply = [&] {
      const auto probe = settings.prefill == PrefillKernel::wgmma ? probe_wgmma : probe_int8;
      return probe(stream, settings.hardware, buffer.get());
    };
    // Reading takes many tries, since the driver may still be clearing memory that was just freed.
    return {best_rate(stream, 60, read),
            settings.prefill == PrefillKernel::blas ? 0 : best_rate(stream, 5, multiply)};
  }

  [[nodiscard]] double bus_bytes_per_second() const override {
    try {
      return bus_rate();
    } catch (const ResourceError& error) {
      log::debug("{}", error.what());
      return 0;
    }
  }

  [[nodiscard]] bool shares_misses(const Program& program, const ExpertsOp& op,
                                   const Picks& picks) const override {
    return cpu_can_imitate(op, program.used_experts(op.route),
                           resolve_settings(activate(), picks).hardware);
  }

  [[nodiscard]] std::optional<std::string> why_unsupported(const Program& program,
                                                           const Op& op) const override {
    return find_obstacle(program, op);
  }

  [[nodiscard]] MemoryUse estimate(const Program& program, OpRange ops,
                                   const StageOptions& options) const override {
    require_support(*this, program, ops, options);
    return estimate_stage(program, ops, options, resolve_settings(activate(), options.picks));
  }

  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               const StageOptions& options) const override {
    require_support(*this, program, ops, options);
    Settings settings = resolve_settings(activate(), options.picks);
    settings.bus_bytes_per_second = options.cached.empty() ? 0 : bus_rate();
    return make_stage(index_, program, ops, options, settings);
  }

 private:
  /// Makes this the calling thread's device. The first time, that creates its context and probes
  /// it.
  const Hardware& activate() const {  // NOLINT(modernize-use-nodiscard)
    check(cudaSetDevice(index_), "select a device");
    const std::scoped_lock lock(probing_);
    if (hardware_.architecture == 0) {
      const int architecture = loaded_architecture();
      slowdowns_ = slowdowns_of(index_);
      const std::string_view mode = environment_variable("GGML_CUDA_CMP_MODE");
      hardware_.instructions = choose_instructions(slowdowns_, mode, cuda_versions().can_replace());
      hardware_.architecture = architecture;
      log::info("{}: {}", info_.name, describe_throttling());
      if (hardware_.instructions != choose_instructions(slowdowns_, mode)) {
        log::warning("{} runs the usual kernels, which are slower on it: {}", info_.name,
                     describe_old_driver());
      }
    }
    return hardware_;
  }

  /// Bytes a second from pinned memory, measured once. Throws ResourceError if none can be had.
  [[nodiscard]] double bus_rate() const {
    constexpr std::size_t bytes = std::size_t{16} << 20;
    constexpr int tries = 12;  // An idle link takes some milliseconds to speed up.
    activate();
    const std::scoped_lock lock(probing_);
    if (bus_rate_ == 0) {
      const PinnedBuffer from = allocate_pinned(bytes);
      const DeviceBuffer to = allocate_device(bytes);
      Stream stream;
      bus_rate_ = best_rate(stream, tries, [&] {
        stream.copy(to.get(), from.get(), bytes);
        return static_cast<double>(bytes);
      });
      log::debug("{} reads the host's memory at {:.1f} GB/s", info_.name, bus_rate_ / 1e9);
    }
    return bus_rate_;
  }

  [[nodiscard]] std::string describe_throttling() const {
    const std::string slow = slowdowns_.list_throttled();
    const std::string replacements = hardware_.instructions.list_replacements();
    return (slow.empty() ? "no instruction is throttled" : "throttled: " + slow) +
           (replacements.empty() ? "" : "; kernels are compiled on first use with " + replacements);
  }

  int index_;
  DeviceInfo info_;
  mutable std::mutex probing_;
  mutable Hardware hardware_;
  mutable Slowdowns slowdowns_;
  mutable double bus_rate_ = 0;
};

}  // namespace

std::vector<std::unique_ptr<Device>> find_devices() {
  std::vector<std::unique_ptr<Device>> devices;
  const int count = count_devices();
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "describe a device");
    if (properties.major * 10 + properties.minor >= 75) {
      devices.push_back(std::make_unique<CudaDevice>(index, properties));
    }
  }
  if (devices.empty()) {
    throw DeviceError("every NVIDIA card here is older than Turing (sm_75); use -dev CPU");
  }
  return devices;
}

}  // namespace kamerton::cuda
