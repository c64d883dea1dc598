#include "backends/cuda/diagnosis.h"

#include <unistd.h>

#include <cerrno>

#include "backends/cuda/blas.h"
#include "backends/library.h"
#include "base/error.h"

namespace kamerton::cuda {
namespace {

std::string version_name(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

void check_permissions() {
  for (const char* node : {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia0"}) {
    if (access(node, R_OK | W_OK) != 0 && (errno == EACCES || errno == EPERM)) {
      throw DeviceError(
          "this user may not open {}; join the group that owns it, or pass it to the container",
          node);
    }
  }
}

}  // namespace

int count_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) {
    return count;
  }
  if (driver_version() == 0) {
    throw DeviceError("no NVIDIA driver is installed; install one to use a CUDA device");
  }
  if (status == cudaErrorInsufficientDriver) {
    throw DeviceError(
        "the NVIDIA driver supports CUDA {}, but this build needs {}; update the driver, or "
        "rebuild with an older toolkit",
        version_name(driver_version()), version_name(CUDART_VERSION));
  }
  check_permissions();
  if (status == cudaErrorNoDevice) {
    throw DeviceError(
        "the NVIDIA driver shows no device; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  check(status, "list its devices");
  return 0;
}

CudaVersions cuda_versions() {
  return {driver_version(), CUDART_VERSION};
}

std::string describe_old_driver() {
  const CudaVersions versions = cuda_versions();
  return fmt::format(
      "avoiding slow instructions needs an NVIDIA driver for CUDA {} or later, and this one is for "
      "{}; update it",
      version_name(versions.needed_to_replace()), version_name(versions.driver));
}

std::string driver_path() {
  return Library(driver_library).path_of("cuInit");
}

std::vector<Fact> describe_libraries() {
  return {{"driver", fmt::format("{}, for CUDA {}", driver_path(), version_name(driver_version()))},
          {"runtime", fmt::format("CUDA {}, built in", version_name(CUDART_VERSION))},
          {"cuBLAS", Blas::describe()}};
}

}  // namespace kamerton::cuda
