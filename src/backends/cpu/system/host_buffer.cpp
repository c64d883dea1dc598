#include "backends/cpu/system/host_buffer.h"

#include <sys/mman.h>

#include <cerrno>

#include "base/error.h"
#include "base/units.h"

namespace kamerton::cpu {

HostBuffer::HostBuffer(std::size_t bytes, std::string_view purpose, bool lock) {
  if (bytes == 0) {
    return;
  }
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) {
    throw ResourceError("no memory for {} of {}; lower -c or -ub, or use a smaller file type",
                        format_bytes(bytes), purpose);
  }
  mapping_ = {static_cast<std::byte*>(address), Unmap{bytes}};
  // Only a hint: without it the pages are merely small.
  madvise(address, bytes, MADV_HUGEPAGE);
  if (lock && mlock(address, bytes) != 0) {
    throw ResourceError("cannot lock {} of {}: {}; raise the limit (ulimit -l) or drop --mlock",
                        format_bytes(bytes), purpose, system_message(errno));
  }
}

void HostBuffer::Unmap::operator()(std::byte* address) const {
  munmap(address, bytes);
}

}  // namespace kamerton::cpu
