#include "server/http/spool.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <span>

#include "base/error.h"

namespace kamerton::server::http {

void Spool::append(std::string_view bytes) {
  if (file_.get() < 0) {
    create();
  }
  require_room(bytes.size());
  while (!bytes.empty()) {
    const ssize_t count = write(file_.get(), bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno != EINTR) {
      fail(errno);
    }
  }
}

std::shared_ptr<const Storage> Spool::finish(std::string_view rest) {
  if (file_.get() < 0) {
    const auto bytes = std::as_bytes(std::span(rest));
    return Storage::adopt({bytes.begin(), bytes.end()});
  }
  append(rest);
  const Descriptor file = std::move(file_);
  return Storage::map(fmt::format("/proc/self/fd/{}", file.get()));
}

void Spool::create() {
  std::string name = folder_ / "kamerton-upload-XXXXXX";
  file_ = Descriptor(mkostemp(name.data(), O_CLOEXEC));
  if (file_.get() < 0 || unlink(name.c_str()) != 0) {
    fail(errno);
  }
}

/// Uploads leave other programs a twentieth of the disk, or a gibibyte if that is less.
void Spool::require_room(std::size_t bytes) const {
  std::error_code error;
  const std::filesystem::space_info disk = space(folder_, error);
  if (!error && disk.available < bytes + std::min<std::uintmax_t>(disk.capacity / 20, 1U << 30U)) {
    fail(ENOSPC);
  }
}

void Spool::fail(int error_number) const {
  throw FileError("cannot keep the upload in {}: {}; start the server with another --tmp-dir",
                  folder_.string(), system_message(error_number));
}

}  // namespace kamerton::server::http
