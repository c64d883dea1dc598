#include <fmt/ranges.h>

#include "backends/registry/registry.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/console.h"

namespace kamerton::cli {

void devices_command(Arguments arguments) {
  const Flags flags("devices", "Lists the devices that -dev can name, and what --set can force.");
  if (!flags.parse(arguments)) {
    return;
  }
  DeviceRegistry registry;
  for (const Device* device : registry.all()) {
    const DeviceMemory memory = device->memory();
    output("{}: {} ({} free of {})\n", device->info().name, device->info().description,
           format_bytes(memory.free), format_bytes(memory.total));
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
