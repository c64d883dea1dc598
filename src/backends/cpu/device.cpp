#include "backends/cpu/device.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "backends/cpu/rates.h"
#include "backends/cpu/stage.h"
#include "backends/cpu/system/core_sets.h"
#include "backends/cpu/system/host_buffer.h"
#include "backends/cpu/system/power.h"
#include "backends/cpu/system/topology.h"
#include "base/error.h"
#include "base/units.h"

namespace kamerton::cpu {
namespace {

class CpuDevice final : public Device, public Offloading {
 public:
  CpuDevice(std::vector<InstructionSet> sets, OffloadOpener open_npu)
      : sets_(std::move(sets)), npu_(std::move(open_npu)) {
    for (const InstructionSet& set : sets_) {
      instruction_set_.candidates.emplace_back(set.name);
    }
    // Only AMX is fast enough to wait for its input; elsewhere the larger tasks cost a little.
    if (sets_.front().name == "amx") {
      task_bands_.candidates = {"4", "1", "2", "8"};
    }
  }

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] DeviceMemory memory() const override {
    return read_memory("/", HostBuffer::untouched_bytes());
  }

  [[nodiscard]] MatrixOffload* offload() const override { return npu_.get(); }

  [[nodiscard]] std::vector<Choice> choices() const override {
    return {decode_cores_, prefetch_bytes_, instruction_set_, prefill_cores_,
            task_tokens_,  task_bands_,     large_tokens_};
  }

  [[nodiscard]] std::string fingerprint() const override {
    return fmt::format("{}; {} cores; {}", sets_.front().name, info_.default_threads,
                       fmt::join(decode_cores_.candidates, " "));
  }

  [[nodiscard]] std::vector<Fact> facts() const override {
    return {{"instruction sets", fmt::to_string(fmt::join(instruction_set_.candidates, ", "))},
            {"threads", fmt::format("{} by default, of {} that can run at once",
                                    info_.default_threads, topology_.concurrency())}};
  }

  [[nodiscard]] std::unique_ptr<EnergyMeter> open_energy_meter() const override {
    return cpu::open_energy_meter();
  }

  [[nodiscard]] DeviceRates measure_rates(const StageOptions& options) const override {
    return cpu::measure_rates(resolve(options));
  }

  [[nodiscard]] MemoryUse estimate(const Program& program, OpRange ops,
                                   const StageOptions& options) const override {
    return CpuStage(program, ops, options, resolve(options)).memory_use();
  }

  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               const StageOptions& options) const override {
    auto stage = std::make_unique<CpuStage>(program, ops, options, resolve(options));
    // The system would grant more than it has, and end the process once that was touched.
    const MemoryUse use = stage->memory_use();
    const auto [free, total] = memory();
    if (use.total() > total) {
      throw ResourceError(
          "the CPU needs {} for weights, {} for the KV cache and {} for activations, but has {} of "
          "memory; lower -c or -ub, or use a smaller file type",
          format_bytes(use.weights), format_bytes(use.cache), format_bytes(use.scratch),
          format_bytes(total));
    }
    stage->offload(npu_, free - std::min(free, use.total()));
    stage->load(options.lock_memory);
    return stage;
  }

 private:
  [[nodiscard]] Settings resolve(const StageOptions& options) const {
    const std::string name = options.picks.get(instruction_set_);
    ThreadPlan threads = plan_threads(options.threads, topology_);
    const auto plan = [&](const Choice& cores, int usual) {
      return plan_core_set(options.picks.get(cores), usual, options.threads, topology_);
    };
    std::optional<ThreadPlan> decode_threads;
    if (options.picks.get(decode_cores_) != "auto" || options.picks.get(prefill_cores_) != "auto") {
      decode_threads = plan(decode_cores_, threads.decode);
      threads = plan(prefill_cores_, threads.prefill);
    }
    return {.kernels = std::ranges::find(sets_, name, &InstructionSet::name)->kernels(),
            .threads = std::move(threads),
            .decode_threads = std::move(decode_threads),
            .limits = options.limits,
            .task_tokens = options.picks.get_number(task_tokens_),
            .task_bands = options.picks.get_number(task_bands_),
            .prefetch_bytes = options.picks.get_number(prefetch_bytes_),
            .large_tokens = options.picks.get_number(large_tokens_)};
  }

  std::vector<InstructionSet> sets_;
  mutable OffloadLink npu_;
  Topology topology_ = read_topology(allowed_cpus());
  DeviceInfo info_{.name = "CPU",
                   .backend = "CPU",
                   .description = read_cpu_name(),
                   .kind = DeviceKind::cpu,
                   .default_threads = topology_.default_threads(),
                   .caches_experts = true};
  // A narrower set seldom wins, and its slow laps would use up a quick race.
  Choice instruction_set_{.name = "cpu.isa",
                          .description = "the instruction set of the kernels",
                          .course = Course::prompt,
                          .long_shot = true};
  Choice decode_cores_{"cpu.decode_cores",
                       "generation's number of threads, or @ and the CPUs to pin them to",
                       list_core_sets(topology_), Course::decode};
  Choice prefill_cores_{"cpu.prefill_cores", "the same for prompts", decode_cores_.candidates,
                        Course::prompt};
  Choice task_tokens_{"cpu.task_tokens",
                      "the most tokens that pass over unpacked weights at a time",
                      {"512", "256", "128"},
                      Course::prompt};
  Choice prefetch_bytes_{"cpu.prefetch_bytes",
                         "how far ahead generation asks for weights; 0 leaves it to the hardware",
                         {"2048", "1024", "4096", "0"},
                         Course::decode};
  Choice task_bands_{"cpu.task_bands",
                     "the most bands of 64 rows that share a pass over a large batch",
                     {"1", "2", "4", "8"},
                     Course::prompt};
  Choice large_tokens_{"cpu.large_tokens",
                       "the smallest batch for AMX, and for the products in 16-bit integers",
                       {"32", std::to_string(max_decode_rows + 1), "64"},
                       Course::small_batches};
};

}  // namespace

std::unique_ptr<Device> make_device(std::vector<InstructionSet> sets, OffloadOpener open_npu) {
  return std::make_unique<CpuDevice>(std::move(sets), std::move(open_npu));
}

}  // namespace kamerton::cpu
