#include "hub/download/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>

#include "base/atomic_file.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton::hub {

Descriptor lock_file(const std::filesystem::path& path, std::string_view task) {
  create_folders(path.parent_path());
  while (true) {
    Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
    if (file.get() < 0) {
      throw_write_error(path, errno);
    }
    int result = flock(file.get(), LOCK_EX | LOCK_NB);
    if (result != 0 && errno == EWOULDBLOCK) {
      log::info("waiting for another process that is {}", task);
      result = flock(file.get(), LOCK_EX);
    }
    if (result != 0 && errno != EINTR) {
      throw FileError("cannot lock {}: {}; keep the cache on a disk that supports locks",
                      path.string(), system_message(errno));
    }
    // A lock on a file that its last holder removed excludes nobody.
    struct stat status {};
    if (result == 0 && (fstat(file.get(), &status) != 0 || status.st_nlink > 0)) {
      return file;
    }
  }
}

}  // namespace kamerton::hub
