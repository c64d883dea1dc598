#include "backends/module.h"

#include "backends/gpu/level_zero/launcher.h"
#include "base/build_id.h"

const char* kamerton_module_build_id() {
  return kamerton::build_id();
}

void kamerton_module_devices(std::vector<std::unique_ptr<kamerton::Device>>& devices) {
  using namespace kamerton::gpu;
  add_devices({"LevelZero", "level_zero", " (Level Zero)", level_zero::find_offers}, devices);
}
