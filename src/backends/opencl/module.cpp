#include "backends/module.h"

#include <algorithm>
#include <iterator>

#include "backends/opencl/device.h"
#include "base/build_id.h"

const char* kamerton_module_build_id() {
  return kamerton::build_id();
}

void kamerton_module_devices(std::vector<std::unique_ptr<kamerton::Device>>& devices) {
  std::ranges::move(kamerton::opencl::find_devices(), std::back_inserter(devices));
}
