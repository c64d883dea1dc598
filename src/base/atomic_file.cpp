#include "base/atomic_file.h"

#include <fcntl.h>
#include <sys/statvfs.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/units.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;

constexpr mode_t usual_mode = 0666;

/// Android lets an app create a nameless file, but forbids the hard link that would name it.
#ifdef __ANDROID__
constexpr bool can_link = false;
#else
constexpr bool can_link = true;
#endif

/// The only way for an unprivileged process to give a nameless file a name.
std::string link_source(const Descriptor& file) {
  return fmt::format("/proc/self/fd/{}", file.get());
}

}  // namespace

AtomicFile::AtomicFile(fs::path path, std::uint64_t expected_bytes) : path_(std::move(path)) {
  std::error_code ignored;
  const fs::file_status status = fs::status(path_, ignored);
  if (!path_.has_filename() || (fs::exists(status) && !fs::is_regular_file(status))) {
    throw FileError("cannot write {}: it is not a regular file; give the path of a file",
                    path_.string());
  }
  const fs::path folder = path_.has_parent_path() ? path_.parent_path() : ".";
  std::random_device random;
  temporary_path_ = folder / fmt::format(".kamerton-{:08x}{:08x}.tmp", random(), random());

  file_ = Descriptor(open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, usual_mode));
  if (!can_link || file_.get() < 0 || access(link_source(file_).c_str(), F_OK) != 0) {
    const int number =
        open(temporary_path_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, usual_mode);
    if (number < 0) {
      throw_write_error(path_, errno);
    }
    file_ = Descriptor(number);
    has_temporary_name_ = true;
  }
  try {
    require_disk_space(file_, path_, expected_bytes);
  } catch (...) {
    fs::remove(temporary_path_, ignored);
    throw;
  }
}

AtomicFile::~AtomicFile() {
  if (has_temporary_name_) {
    unlink(temporary_path_.c_str());
  }
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  write_all(file_, path_, bytes);
}

void AtomicFile::commit() {
  if (fsync(file_.get()) != 0) {
    throw_write_error(path_, errno);
  }
  // A link cannot replace a file, so a nameless one also goes by way of the temporary name.
  if (!has_temporary_name_ && linkat(AT_FDCWD, link_source(file_).c_str(), AT_FDCWD,
                                     temporary_path_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    throw_write_error(path_, errno);
  }
  has_temporary_name_ = true;
  if (std::rename(temporary_path_.c_str(), path_.c_str()) != 0) {
    throw_write_error(path_, errno);
  }
  has_temporary_name_ = false;
  file_ = Descriptor();
}

void write_atomically(const fs::path& path, std::string_view text) {
  AtomicFile file(path, text.size());
  file.write(std::as_bytes(std::span(text)));
  file.commit();
}

void create_folders(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    throw_write_error(folder, error.value());
  }
}

void require_disk_space(const Descriptor& file, const fs::path& path, std::uint64_t bytes) {
  struct statvfs disk {};
  // Some network file systems report no size. Writing will tell.
  if (fstatvfs(file.get(), &disk) != 0 || disk.f_blocks == 0) {
    return;
  }
  const std::uint64_t available = std::uint64_t{disk.f_bavail} * disk.f_frsize;
  if (bytes > available) {
    throw ResourceError(
        "{} needs {}, but its disk has {} free; free some space or use another disk", path.string(),
        format_bytes(bytes), format_bytes(available));
  }
}

void write_all(const Descriptor& file, const fs::path& path, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file.get(), bytes.data(), bytes.size());
    if (written >= 0) {
      bytes = bytes.subspan(written);
    } else if (errno != EINTR) {
      throw_write_error(path, errno);
    }
  }
}

void throw_write_error(const fs::path& path, int error_number) {
  if (error_number == ENOSPC || error_number == EDQUOT || error_number == EFBIG) {
    throw ResourceError("cannot write {}: {}; free some space or use another disk", path.string(),
                        system_message(error_number));
  }
  throw FileError("cannot write {}: {}; check that its folder exists and is writable",
                  path.string(), system_message(error_number));
}

}  // namespace kamerton
