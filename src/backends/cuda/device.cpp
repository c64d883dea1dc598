#include "backends/cuda/device.h"

#include <algorithm>
#include <string>

#include "backends/cuda/blas.h"
#include "backends/cuda/kernels/probe.h"
#include "backends/cuda/stage.h"
#include "base/error.h"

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

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, const cudaDeviceProp& properties)
      : index_(index),
        info_{"CUDA" + std::to_string(index), "CUDA", properties.name, DeviceKind::gpu, 0, true},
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
    for (Choice& choice : choices) {
      std::erase_if(choice.candidates,
                    [](const std::string& name) { return name == "blas" && !Blas::installed(); });
    }
    return choices;
  }

  [[nodiscard]] DeviceRates measure_rates(const StageOptions& options) const override {
    const Settings settings = resolve_settings(activate(), options.picks);
    const std::size_t bytes = std::min<std::size_t>(memory().free / 32 * 16, std::size_t{2} << 30);
    const DeviceBuffer buffer = allocate_device(bytes);
    Stream stream;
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

  [[nodiscard]] MemoryUse estimate(const Program& program, OpRange ops,
                                   const StageOptions& options) const override {
    return estimate_stage(program, ops, options, resolve_settings(activate(), options.picks));
  }

  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               const StageOptions& options) const override {
    return make_stage(index_, program, ops, options, resolve_settings(activate(), options.picks));
  }

 private:
  /// Makes this the calling thread's device, which creates its context the first time.
  Hardware activate() const {  // NOLINT(modernize-use-nodiscard)
    check(cudaSetDevice(index_), "select a device");
    Hardware hardware = hardware_;
    hardware.architecture = loaded_architecture();
    return hardware;
  }

  int index_;
  DeviceInfo info_;
  Hardware hardware_;
};

std::string version_name(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

int count_devices() {
  int count = 0;
  int driver = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  cudaDriverGetVersion(&driver);
  if (driver == 0) {
    throw DeviceError("no NVIDIA driver is installed; install one to use a CUDA device");
  }
  if (status == cudaErrorInsufficientDriver) {
    throw DeviceError(
        "the NVIDIA driver supports CUDA {}, but this build needs {}; update the driver, or "
        "rebuild "
        "with an older toolkit",
        version_name(driver), version_name(CUDART_VERSION));
  }
  if (status == cudaErrorNoDevice) {
    throw DeviceError(
        "the NVIDIA driver shows no device; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  check(status, "list its devices");
  return count;
}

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
