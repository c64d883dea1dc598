#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "backends/backend.h"
#include "backends/gpu/launcher.h"

namespace kamerton::gpu {

/// A device that an API reaches, and how it was found.
struct Offer {
  std::unique_ptr<Launcher> launcher;
  std::vector<Fact> facts;
};

/// One way to launch the kernels.
struct Api {
  std::string_view name;           ///< "LevelZero", for "LevelZero0".
  std::string_view selector_name;  ///< In ONEAPI_DEVICE_SELECTOR, or empty if that has no say.
  std::string_view suffix;         ///< Tells a card's two descriptions, and so profiles, apart.
  /// Throws DeviceError, with the reason and the remedy, if there are none.
  std::vector<Offer> (*find_offers)();
};

/// Appends the devices that can run the kernels and that ONEAPI_DEVICE_SELECTOR admits. Throws
/// DeviceError, with the reason and the remedy, if there are none.
void add_devices(const Api& api, std::vector<std::unique_ptr<Device>>& devices);

}  // namespace kamerton::gpu
