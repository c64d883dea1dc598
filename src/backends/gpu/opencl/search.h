#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/library.h"

namespace kamerton::gpu::opencl {

/// Where an OpenCL loader or driver may be.
struct Location {
  std::string name;
  /// Android keeps a vendor's libraries, and those that they need, out of an app's reach. Its
  /// linker opens them in a namespace of their own, "sphal", as it does for graphics drivers.
  bool in_vendor_namespace = false;

  [[nodiscard]] std::string describe() const;
  /// Throws DeviceError with the linker's reason.
  [[nodiscard]] Library open() const;
};

/// $KAMERTON_OPENCL_LIBRARY alone if that is set. Otherwise the system's loader, and then drivers
/// that no loader may know of.
std::vector<Location> search_order();

/// What to do when none of those has a device.
std::string_view search_remedy();

}  // namespace kamerton::gpu::opencl
