// What the engine links against in place of the back ends. No target looks for a device.

#include "backends/reference/device.h"
#include "backends/registry/gpu_signs.h"
#include "backends/registry/registry.h"
#include "base/error.h"

namespace kamerton {

std::vector<const Device*> DeviceRegistry::all() {
  return {};
}

std::vector<const Device*> DeviceRegistry::default_gpus() {
  return {};
}

const Device& DeviceRegistry::find(std::string_view name) {
  throw DeviceError("there is no device {}: the fuzzer is built without back ends", name);
}

std::unique_ptr<Device> reference::make_device() {
  throw DeviceError("there is no reference device: the fuzzer is built without back ends");
}

std::string gpu_signs() {
  return {};
}

}  // namespace kamerton
