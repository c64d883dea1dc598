#include "backends/module.h"

#include "backends/gpu/vulkan/launcher.h"
#include "base/build_id.h"

const char* kamerton_module_build_id() {
  return kamerton::build_id();
}

void kamerton_module_devices(std::vector<std::unique_ptr<kamerton::Device>>& devices) {
  using namespace kamerton::gpu;
  add_devices({"Vulkan", "", " (Vulkan)", vulkan::find_offers}, devices);
}
