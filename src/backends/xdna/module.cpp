#include "backends/xdna/module.h"

#include "backends/module.h"
#include "backends/xdna/kernel.h"
#include "backends/xdna/npu.h"
#include "base/build_id.h"

const char* kamerton_module_build_id() {
  return kamerton::build_id();
}

void kamerton_module_xrt_version(std::string& version) {
  version = kamerton::xdna::xrt_version();
}

void kamerton_module_open_npu(const kamerton::xdna::Design& design,
                              std::unique_ptr<kamerton::MatrixOffload>& offload) {
  offload = kamerton::xdna::open_npu(design);
}
