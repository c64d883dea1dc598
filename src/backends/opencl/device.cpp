#include "backends/opencl/device.h"

#include <algorithm>
#include <chrono>
#include <string>

#include "backends/opencl/cl/driver.h"
#include "backends/opencl/cl/launcher.h"
#include "backends/opencl/kernels/shared.h"
#include "backends/opencl/queue.h"
#include "backends/opencl/settings.h"
#include "backends/opencl/stage.h"
#include "base/error.h"
#include "base/units.h"

namespace kamerton::opencl {
namespace {

constexpr std::size_t least_local_bytes = std::size_t{32} << 10U;

class OpenClDevice final : public Device {
 public:
  OpenClDevice(std::size_t index, std::unique_ptr<Launcher> launcher)
      : context_(std::move(launcher)),
        info_{.name = "OpenCL" + std::to_string(index),
              .backend = "OpenCL",
              .description = context_.traits().name,
              .kind = context_.traits().is_gpu ? DeviceKind::gpu : DeviceKind::cpu} {}

  /// Whether the kernels' work-groups fit.
  [[nodiscard]] bool large_enough() const {
    return context_.traits().largest_work_group >= group_lanes &&
           context_.traits().local_bytes >= least_local_bytes;
  }

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }

  /// OpenCL does not tell what other programs hold.
  [[nodiscard]] DeviceMemory memory() const override {
    const auto total = context_.traits().global_bytes;
    return {total - std::min(total, context_.allocated()), total};
  }

  [[nodiscard]] std::vector<Choice> choices() const override { return list_choices(context_); }

  [[nodiscard]] std::string fingerprint() const override { return context_.traits().driver; }

  [[nodiscard]] std::vector<Fact> facts() const override {
    return {{"library", cl::driver().path},
            {"driver", context_.traits().driver},
            {"compute units", std::to_string(context_.traits().compute_units)},
            {"largest buffer", format_bytes(context_.largest_buffer())}};
  }

  [[nodiscard]] DeviceRates measure_rates(const StageOptions& /*options*/) const override {
    using Clock = std::chrono::steady_clock;
    constexpr std::size_t group_bytes = 4 * sizeof(std::uint32_t) * group_lanes * probe_loads;
    constexpr std::uint64_t most_bytes = std::uint64_t{1} << 30U;
    const std::uint64_t room =
        std::min({memory().free / 16, std::uint64_t{context_.largest_buffer()}, most_bytes});
    const auto groups = static_cast<int>(std::max<std::uint64_t>(1, room / group_bytes));
    const std::size_t bytes = groups * group_bytes;
    const Kernel kernel = context_.create_kernel({{"probe.cl"}}, "probe_reading");
    const Buffer buffer = context_.allocate(bytes);
    Queue queue(context_);
    queue.clear(buffer, bytes);
    double best = 0;
    for (int run = 0; run < 4; ++run) {
      const Clock::time_point start = Clock::now();
      queue.launch(kernel, {groups}, buffer);
      queue.finish();
      const std::chrono::duration<double> elapsed = Clock::now() - start;
      best = std::max(best, static_cast<double>(bytes) / elapsed.count());
    }
    return {best};
  }

  [[nodiscard]] MemoryUse estimate(const Program& program, OpRange ops,
                                   const StageOptions& options) const override {
    return estimate_stage(context_, program, ops, options);
  }

  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               const StageOptions& options) const override {
    return make_stage(context_, program, ops, options);
  }

 private:
  mutable Context context_;
  DeviceInfo info_;
};

}  // namespace

std::vector<std::unique_ptr<Device>> find_devices() {
  std::vector<std::unique_ptr<Device>> devices;
  for (std::unique_ptr<Launcher>& launcher : cl::find_launchers()) {
    if (auto device = std::make_unique<OpenClDevice>(devices.size(), std::move(launcher));
        device->large_enough()) {
      devices.push_back(std::move(device));
    }
  }
  if (devices.empty()) {
    throw DeviceError(
        "no OpenCL device has work-groups of {} with {} of local memory; use -dev CPU",
        int{group_lanes}, format_bytes(least_local_bytes));
  }
  return devices;
}

}  // namespace kamerton::opencl
