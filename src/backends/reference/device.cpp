#include "backends/reference/device.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <new>
#include <thread>

#include "backends/reference/numerics.h"
#include "backends/reference/stage.h"
#include "base/error.h"
#include "base/parallel_for.h"
#include "base/units.h"

namespace kamerton::reference {
namespace {

class ReferenceDevice final : public Device {
 public:
  [[nodiscard]] const DeviceInfo& info() const override { return info_; }

  /// It keeps its weights in the mapped file, whose pages the system can always drop, so it counts
  /// all of the host's memory as free.
  [[nodiscard]] DeviceMemory memory() const override {
    const auto total = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    return {.free = total, .total = total};
  }

  [[nodiscard]] std::vector<Choice> choices() const override { return {}; }

  [[nodiscard]] DeviceRates measure_rates(const StageOptions& options) const override {
    constexpr int parts = 16;
    constexpr std::size_t part_length = 1U << 20U;
    const std::vector<double> data(parts * part_length, 1.0);
    const auto start = std::chrono::steady_clock::now();
    parallel_for(parts, thread_count(options), [&](int index) {
      const auto part = std::span(data).subspan(index * part_length, part_length);
      KAMERTON_ASSERT(dot(part, part) == part_length);
    });
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return {static_cast<double>(std::span(data).size_bytes()) / elapsed.count()};
  }

  [[nodiscard]] MemoryUse estimate(const Program& program, OpRange ops,
                                   const StageOptions& options) const override {
    MemoryUse use;
    std::map<const std::byte*, std::size_t> distinct_tensors;
    for (const int index : present_ops(ops, options)) {
      for (const LowRankTerm* term : traits_of(program.ops[index]).terms) {
        for (const Tensor* tensor : {&term->down, &term->up}) {
          distinct_tensors[tensor->bytes.data()] = tensor->size_bytes();
        }
      }
      if (options.is_streamed(index) ||
          traits_of(program.ops[index]).tensor_use == TensorUse::unloaded) {
        continue;
      }
      for (const Tensor* tensor : traits_of(program.ops[index]).tensors) {
        distinct_tensors[tensor->bytes.data()] = tensor->size_bytes();
      }
    }
    for (const auto& [address, bytes] : distinct_tensors) {
      use.weights += bytes;
    }
    const CacheLayout layout = stage_layout(program, ops, options);
    for (const CacheGroup group : cache_groups) {
      use.cache += layout.part_bytes(group) * options.limits.slots(group);
    }
    for (const Activation& activation : program.activations) {
      use.scratch += sizeof(float) * activation.width * activation_rows(activation, options.limits);
    }
    return use;
  }

  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               const StageOptions& options) const override {
    const MemoryUse use = estimate(program, ops, options);
    const auto too_large = [&] {
      return ResourceError("the reference device cannot allocate {}; lower -c or -ub",
                           format_bytes(use.cache + use.scratch));
    };
    if (use.cache + use.scratch > memory().total) {
      throw too_large();
    }
    try {
      return make_stage(program, ops, options, thread_count(options));
    } catch (const std::bad_alloc&) {
      throw too_large();
    }
  }

 private:
  [[nodiscard]] int thread_count(const StageOptions& options) const {
    const int asked = std::max(options.threads.decode, options.threads.prefill);
    return asked > 0 ? asked : info_.default_threads;
  }

  DeviceInfo info_{
      .name = "reference",
      .backend = "reference",
      .description = "slow, exact definitions for checking the other devices",
      .kind = DeviceKind::reference,
      .default_threads = static_cast<int>(std::max(1U, std::thread::hardware_concurrency())),
      .streams_weights = true};
};

}  // namespace

std::unique_ptr<Device> make_device() {
  return std::make_unique<ReferenceDevice>();
}

}  // namespace kamerton::reference
