#pragma once

#include <memory>
#include <vector>

#include "backends/backend.h"

/// GPU and NPU back ends are shared objects, lib/kamerton/libkamerton-<name>.so, opened at run time
/// so that one binary starts on a machine with no driver. A module exports these two functions.
#pragma GCC visibility push(default)
extern "C" {

/// The `build_id()` that the module was built with. The core calls nothing else in a module whose
/// id differs from its own, since the two share C++ types.
const char* kamerton_module_build_id();

/// Appends the module's devices, cheaply. Throws DeviceError, with the reason and the remedy, if
/// there are none.
void kamerton_module_devices(std::vector<std::unique_ptr<kamerton::Device>>& devices);
}
#pragma GCC visibility pop
