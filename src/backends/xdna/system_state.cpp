#include "backends/xdna/system_state.h"

#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.h"
#include "base/units.h"

namespace kamerton::xdna {
namespace {

namespace fs = std::filesystem;

/// XRT maps a heap of this size when it opens the NPU.
constexpr std::uint64_t heap_bytes = std::uint64_t{64} << 20U;

}  // namespace

std::string describe_driver(const fs::path& root) {
  std::error_code absent;
  return fs::exists(root / "sys/module/amdxdna", absent)
             ? "amdxdna is loaded"
             : "amdxdna is not loaded; it needs a Ryzen AI CPU, and Linux 6.14 or AMD's "
               "xdna-driver";
}

std::string describe_device_node(const fs::path& root) {
  std::error_code absent;
  for (const fs::directory_entry& entry :
       fs::directory_iterator(root / "sys/class/accel", absent)) {
    if (fs::read_symlink(entry.path() / "device/driver", absent).filename() != "amdxdna") {
      continue;
    }
    const fs::path node = root / "dev/accel" / entry.path().filename();
    if (access(node.c_str(), R_OK | W_OK) == 0) {
      return fmt::format("{} can be opened", node.string());
    }
    const int reason = errno;
    return fmt::format("{}: {}; {}", node.string(), system_message(reason),
                       reason == ENOENT ? "in a container, pass the device in"
                                        : "join its group, usually render, and log in again");
  }
  return "none belongs to amdxdna; enable the NPU in the BIOS, and look in dmesg for its firmware";
}

std::optional<std::uint64_t> locked_memory_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
    return std::nullopt;
  }
  return limit.rlim_cur;
}

std::string describe_locked_memory(std::optional<std::uint64_t> limit) {
  if (!limit) {
    return "unlimited";
  }
  return fmt::format(
      "{}, which {} unless you are root; raise memlock in /etc/security/limits.conf",
      format_bytes(*limit),
      *limit <= heap_bytes ? "is too little to open the NPU" : "may cap the NPU's weights");
}

}  // namespace kamerton::xdna
