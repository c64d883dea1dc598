#include "backends/gpu/launcher.h"

#include "base/log.h"

namespace kamerton::gpu {

void fail_to_compile(const Traits& device, const Source& source, std::string_view log) {
  log::debug("{}", log);
  if (const std::size_t error = log.find("error"); error != std::string_view::npos) {
    log.remove_prefix(log.rfind('\n', error) + 1);
  }
  throw CompileError(fmt::format("{} cannot compile {}: {}", device.name, source.name,
                                 log.substr(0, log.find('\n'))));
}

}  // namespace kamerton::gpu
