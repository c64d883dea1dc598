#pragma once

#include <cstdlib>
#include <string>
#include <string_view>

#include "backends/backend.h"
#include "base/environment.h"

namespace kamerton {

/// Says what a device is, if that means that it is used only when it is named. Otherwise empty.
inline std::string_view why_only_by_name(const Device& device) {
  const DeviceInfo& info = device.info();
  if (info.kind != DeviceKind::gpu) {
    return info.backend == "CPU" ? "" : "a runtime for the CPU";
  }
  if (info.backend != "Vulkan") {
    return {};
  }
  const auto is_by = [identity = info.description + device.fingerprint()](const char* maker) {
    return identity.find(maker) != std::string::npos;
  };
  // Its drivers are reported to give wrong numbers, and OpenCL has kernels written for it.
  if (is_by("Adreno") && !environment_variable("ANDROID_ROOT").empty()) {
    return "Vulkan on an Adreno phone";
  }
  // NVIDIA's Vulkan ignores the variable, which its OpenCL obeys. Empty is not the same as unset.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing in Kamerton changes the environment.
  const bool is_set = std::getenv("CUDA_VISIBLE_DEVICES") != nullptr;
  return is_by("NVIDIA") && is_set ? "a card that CUDA_VISIBLE_DEVICES may hide" : "";
}

}  // namespace kamerton
