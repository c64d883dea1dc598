#pragma once

#include <memory>
#include <string>

#include "backends/offload.h"
#include "backends/xdna/design.h"

/// libkamerton-xdna.so offers no device. It exports these beside `kamerton_module_build_id`.
#pragma GCC visibility push(default)
extern "C" {

/// The version of the XRT library that was loaded.
void kamerton_module_xrt_version(std::string& version);

/// Loads a design and checks its answer. Throws DeviceError or ResourceError.
void kamerton_module_open_npu(const kamerton::xdna::Design& design,
                              std::unique_ptr<kamerton::MatrixOffload>& offload);
}
#pragma GCC visibility pop
