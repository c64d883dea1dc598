#include "backends/gpu/device.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <string>

#include "backends/gpu/kernels/shared.h"
#include "backends/gpu/oneapi_selector.h"
#include "backends/gpu/queue.h"
#include "backends/gpu/settings.h"
#include "backends/gpu/stage.h"
#include "backends/gpu/support.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/units.h"

namespace kamerton::gpu {
namespace {

constexpr std::size_t least_local_bytes = std::size_t{32} << 10U;
/// What a work-group of `probe_reading` reads.
constexpr std::size_t probed_bytes = 4 * sizeof(std::uint32_t) * group_lanes * probe_loads;
/// One op of a longer step would hold up the display.
constexpr int integrated_step_rows = 512;

bool can_run_kernels(const Traits& traits) {
  return traits.compiles_source && traits.largest_work_group >= group_lanes &&
         traits.local_bytes >= least_local_bytes;
}

/// An integrated GPU with more memory than the system sees was given it by the firmware, for good.
bool shares_host_memory(const Traits& traits) {
  const auto host = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  return traits.integrated && traits.global_bytes <= host;
}

/// Only Vulkan's kernels read the host's memory. An integrated GPU would hold the weights twice.
bool takes_hosted_weights(const Traits& traits) {
  return traits.language == Language::glsl && !(traits.is_gpu && traits.integrated);
}

/// In bytes per second.
double time_reading(Context& context, const Buffer& buffer) {
  using Clock = std::chrono::steady_clock;
  const std::size_t groups = buffer.size() / probed_bytes;
  const Kernel kernel = context.create_kernel({{"probe.cl"}}, "probe_reading");
  Queue queue(context);
  queue.clear(buffer, buffer.size());
  double best = 0;
  for (int run = 0; run < 4; ++run) {
    const Clock::time_point start = Clock::now();
    queue.launch(kernel, {static_cast<int>(groups)}, buffer);
    queue.finish();
    const std::chrono::duration<double> elapsed = Clock::now() - start;
    best = std::max(best, static_cast<double>(groups * probed_bytes) / elapsed.count());
  }
  return best;
}

class GpuDevice final : public Device {
 public:
  GpuDevice(const Api& api, std::size_t index, Offer offer)
      : context_(std::move(offer.launcher)),
        facts_(std::move(offer.facts)),
        info_{.name = fmt::format("{}{}", api.name, index),
              .backend = std::string(api.name),
              .description = fmt::format("{}{}", context_.traits().name, api.suffix),
              .kind = context_.traits().is_gpu ? DeviceKind::gpu : DeviceKind::cpu,
              .streams_weights = takes_hosted_weights(context_.traits()),
              .shares_host_memory = shares_host_memory(context_.traits()),
              .caches_experts = takes_hosted_weights(context_.traits()),
              .uuid = context_.traits().uuid,
              .usual_step_rows = context_.traits().integrated ? integrated_step_rows : 0} {}

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }

  /// Only Vulkan tells what other programs hold.
  [[nodiscard]] DeviceMemory memory() const override {
    const auto total = context_.traits().global_bytes;
    const std::uint64_t left = total - std::min(total, context_.allocated());
    return {std::min(left, context_.free_bytes().value_or(left)), total};
  }

  [[nodiscard]] std::vector<Choice> choices() const override { return list_choices(context_); }

  [[nodiscard]] std::string fingerprint() const override { return context_.traits().driver; }

  [[nodiscard]] double compiling_seconds() const override { return context_.compiling_seconds(); }

  [[nodiscard]] std::vector<Fact> facts() const override {
    const Traits& traits = context_.traits();
    std::vector<Fact> facts = facts_;
    facts.push_back({"driver", traits.driver});
    facts.push_back({"compute units", std::to_string(traits.compute_units)});
    facts.push_back({"largest buffer", format_bytes(traits.largest_buffer)});
    // A runtime for the CPU may offer every size up to thousands.
    constexpr std::size_t most_listed = 8;
    if (const auto& sizes = traits.subgroup_sizes; sizes.size() > most_listed) {
      facts.push_back({"subgroup sizes",
                       fmt::format("{} to {}", std::ranges::min(sizes), std::ranges::max(sizes))});
    } else if (!sizes.empty()) {
      facts.push_back({"subgroup sizes", fmt::to_string(fmt::join(sizes, ", "))});
    }
    return facts;
  }

  [[nodiscard]] DeviceRates measure_rates(const StageOptions& /*options*/) const override {
    constexpr std::uint64_t most_bytes = std::uint64_t{1} << 30U;
    const std::uint64_t room =
        std::min({memory().free / 16, std::uint64_t{context_.largest_buffer()}, most_bytes});
    return {time_reading(context_, context_.allocate(std::max<std::size_t>(room, probed_bytes)))};
  }

  [[nodiscard]] double bus_bytes_per_second() const override {
    // More than a card's cache holds.
    constexpr std::size_t bytes = std::size_t{128} << 20U;
    std::call_once(bus_timed_, [&] {
      if (info_.caches_experts) {
        bus_rate_ = time_reading(context_, context_.allocate_on_host(bytes).buffer);
      }
    });
    return bus_rate_;
  }

  [[nodiscard]] std::optional<std::string> why_unsupported(const Program& /*program*/,
                                                           const Op& op) const override {
    return find_obstacle(op);
  }

  [[nodiscard]] MemoryUse estimate(const Program& program, OpRange ops,
                                   const StageOptions& options) const override {
    require_support(*this, program, ops, options);
    return estimate_stage(context_, program, ops, options);
  }

  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               const StageOptions& options) const override {
    require_support(*this, program, ops, options);
    return make_stage(context_, program, ops, options);
  }

 private:
  mutable Context context_;
  std::vector<Fact> facts_;
  DeviceInfo info_;
  mutable std::once_flag bus_timed_;
  mutable double bus_rate_ = 0;
};

}  // namespace

void add_devices(const Api& api, std::vector<std::unique_ptr<Device>>& devices) {
  const std::string_view selection =
      api.selector_name.empty() ? "" : environment_variable("ONEAPI_DEVICE_SELECTOR");
  const OneApiSelector selector(selection, api.selector_name);
  std::vector<Offer> offers = selector.admits_any() ? api.find_offers() : std::vector<Offer>();
  bool any_admitted = false;
  std::size_t added = 0;
  for (int index = 0; Offer & offer : offers) {
    const Traits& traits = offer.launcher->traits();
    if (selector.admits(index++, traits.is_gpu)) {
      any_admitted = true;
      if (can_run_kernels(traits)) {
        devices.push_back(std::make_unique<GpuDevice>(api, added++, std::move(offer)));
      }
    }
  }
  if (!any_admitted) {
    throw DeviceError(
        "ONEAPI_DEVICE_SELECTOR is '{}', which leaves no {} device; change or unset it", selection,
        api.selector_name);
  }
  if (added == 0) {
    throw DeviceError(
        "no {} device has a compiler, and work-groups of {} with {} of local memory; use -dev CPU",
        api.name, int{group_lanes}, format_bytes(least_local_bytes));
  }
}

}  // namespace kamerton::gpu
