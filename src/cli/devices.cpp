#include <fmt/ranges.h>

#include <algorithm>

#include "backends/registry/registry.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/console.h"

namespace kamerton::cli {
namespace {

/// Names the first device that is the same card, if that is another.
std::string note_alias(const Device& device, std::span<const Device* const> devices) {
  const auto first = std::ranges::find_if(
      devices, [&](const Device* other) { return other->info().is_same_card(device.info()); });
  return first == devices.end() || *first == &device
             ? ""
             : ", the same card as " + (*first)->info().name;
}

}  // namespace

void devices_command(Arguments arguments) {
  const Flags flags("devices", "Lists the devices that -dev can name, and what --set can force.");
  if (!flags.parse(arguments)) {
    return;
  }
  DeviceRegistry registry;
  const std::vector<const Device*> devices = registry.all();
  for (const Device* device : devices) {
    const DeviceMemory memory = device->memory();
    output("{}: {} ({} free of {}){}\n", device->info().name, device->info().description,
           format_bytes(memory.free), format_bytes(memory.total), note_alias(*device, devices));
    for (const Choice& choice : device->choices()) {
      output("  {} = {}\n      {}\n", choice.name, fmt::join(choice.candidates, " | "),
             choice.description);
    }
  }
  for (const auto& [module, reason] : registry.failures()) {
    output("The {} module offers no device: {}\n", module, reason);
  }
}

}  // namespace kamerton::cli
