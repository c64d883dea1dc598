// Preloaded, it makes a machine look as if it had no GPU, by denying access to every device node.

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's are
// reserved.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved.
[[gnu::visibility("default")]] int access(const char* path, int mode) noexcept {
  if (std::string_view(path).starts_with("/dev/")) {
    errno = ENOENT;
    return -1;
  }
  return faccessat(AT_FDCWD, path, mode, 0);
}
