#include "backends/gpu/vulkan/api.h"

#include "backends/library.h"
#include "base/error.h"

namespace kamerton::gpu::vulkan {
namespace {

PFN_vkGetInstanceProcAddr open_loader() {
  const Library loader("libvulkan.so.1");
  PFN_vkGetInstanceProcAddr entry = nullptr;
  if (!loader.find(entry, "vkGetInstanceProcAddr")) {
    throw DeviceError("there is no Vulkan loader ({}); install libvulkan1", loader.failure());
  }
  return entry;
}

vk::raii::Instance create_instance(const vk::raii::Context& context) {
  const vk::ApplicationInfo application{.pApplicationName = "Kamerton",
                                        .apiVersion = VK_API_VERSION_1_3};
  try {
    return {context, vk::InstanceCreateInfo{.pApplicationInfo = &application}};
  } catch (const vk::SystemError& error) {
    throw DeviceError(
        "no Vulkan driver starts ({}); install the card's, such as mesa-vulkan-drivers",
        error.code().message());
  }
}

}  // namespace

void fail_to(std::string_view action, const vk::SystemError& error) {
  switch (static_cast<vk::Result>(error.code().value())) {
    case vk::Result::eErrorOutOfDeviceMemory:
    case vk::Result::eErrorOutOfHostMemory:
    case vk::Result::eErrorTooManyObjects:
      throw ResourceError("Vulkan cannot {}, for lack of memory; lower -c, -ub or -ngl", action);
    case vk::Result::eErrorDeviceLost:
      throw DeviceError(
          "Vulkan cannot {}: the device was lost, as when its driver resets it; start again, with "
          "a lower -ub if it recurs",
          action);
    default:
      throw DeviceError("Vulkan cannot {} ({}); update its driver, or use another -dev", action,
                        error.code().message());
  }
}

Instance::Instance() : context_(open_loader()), instance_(create_instance(context_)) {}

}  // namespace kamerton::gpu::vulkan
