#include "backends/opencl/device.h"

#include <algorithm>
#include <chrono>
#include <string>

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
  OpenClDevice(std::size_t index, cl_device_id device)
      : context_(device),
        info_{.name = "OpenCL" + std::to_string(index),
              .backend = "OpenCL",
              .description = context_.describe(CL_DEVICE_NAME),
              .kind = (context_.query<cl_device_type>(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU) != 0
                          ? DeviceKind::gpu
                          : DeviceKind::cpu} {}

  /// Whether the kernels' work-groups fit.
  [[nodiscard]] bool large_enough() const {
    return context_.query<std::size_t>(CL_DEVICE_MAX_WORK_GROUP_SIZE) >= group_lanes &&
           context_.query<cl_ulong>(CL_DEVICE_LOCAL_MEM_SIZE) >= least_local_bytes;
  }

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }

  /// OpenCL does not tell what other programs hold.
  [[nodiscard]] DeviceMemory memory() const override {
    const auto total = context_.query<cl_ulong>(CL_DEVICE_GLOBAL_MEM_SIZE);
    return {total - std::min(total, context_.allocated()), total};
  }

  [[nodiscard]] std::vector<Choice> choices() const override { return list_choices(context_); }

  [[nodiscard]] std::string fingerprint() const override {
    return context_.describe(CL_DEVICE_VERSION) + "; " + context_.describe(CL_DRIVER_VERSION);
  }

  [[nodiscard]] std::vector<Fact> facts() const override {
    return {{"library", driver().path},
            {"version", context_.describe(CL_DEVICE_VERSION)},
            {"driver", context_.describe(CL_DRIVER_VERSION)},
            {"compute units", std::to_string(context_.query<cl_uint>(CL_DEVICE_MAX_COMPUTE_UNITS))},
            {"largest buffer", format_bytes(context_.largest_buffer())}};
  }

  [[nodiscard]] DeviceRates measure_rates(const StageOptions& /*options*/) const override {
    using Clock = std::chrono::steady_clock;
    constexpr std::size_t group_bytes = sizeof(cl_uint4) * group_lanes * probe_loads;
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
  for (cl_device_id id : driver().devices) {
    if (auto device = std::make_unique<OpenClDevice>(devices.size(), id); device->large_enough()) {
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
