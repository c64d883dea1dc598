#include "backends/registry/gpu_signs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "base/environment.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;
using Signs = std::set<std::string>;

void add_variables(Signs& signs, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const std::string_view value = environment_variable(name); !value.empty()) {
      signs.insert(fmt::format("{}={}", name, value));
    }
  }
}

bool can_open(const fs::path& node) {
  return access(node.c_str(), R_OK | W_OK) == 0;
}

void add_device_nodes(Signs& signs) {
  // NVIDIA, Adreno, Mali, and Windows' GPUs under WSL.
  for (const char* node : {"/dev/nvidiactl", "/dev/kgsl-3d0", "/dev/mali0", "/dev/dxg"}) {
    if (can_open(node)) {
      signs.insert(node);
    }
  }
  std::error_code absent;
  for (const fs::path& node : fs::directory_iterator("/dev/dri", absent)) {
    if (node.filename().string().starts_with("renderD") && can_open(node)) {
      std::string model;
      std::ifstream("/sys/class/drm" / node.filename() / "device" / "device") >> model;
      signs.insert(fmt::format("{} {}", node.string(), model));
    }
  }
}

/// A driver's package writes its ICD file anew with each update.
void add_installed_drivers(Signs& signs) {
  std::error_code absent;
  for (const char* folder :
       {"/etc/OpenCL/vendors", "/etc/vulkan/icd.d", "/usr/share/vulkan/icd.d"}) {
    for (const fs::directory_entry& file : fs::directory_iterator(folder, absent)) {
      const auto written = file.last_write_time(absent).time_since_epoch().count();
      signs.insert(fmt::format("{} {}", file.path().string(), static_cast<long long>(written)));
    }
  }
}

}  // namespace

std::string gpu_signs() {
  Signs signs;
  add_device_nodes(signs);
  add_variables(signs, {"ANDROID_ROOT", "KAMERTON_OPENCL_LIBRARY", "ZE_ENABLE_ALT_DRIVERS"});
  if (!signs.empty()) {
    add_installed_drivers(signs);
    add_variables(signs, {"CUDA_VISIBLE_DEVICES", "OCL_ICD_VENDORS", "ONEAPI_DEVICE_SELECTOR",
                          "VK_DRIVER_FILES", "VK_ICD_FILENAMES", "ZE_AFFINITY_MASK"});
  }
  return fmt::to_string(fmt::join(signs, "; "));
}

}  // namespace kamerton
