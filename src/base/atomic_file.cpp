#include "base/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>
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
constexpr mode_t access_bits = 0777;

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

/// Where the links from `path` end, whether or not a file is there.
fs::path follow_links(fs::path path) {
  // The system's own limit, which `stat` has applied, unless the links have changed since.
  constexpr int most_links = 40;
  std::error_code error;
  for (int count = 0; count < most_links; ++count) {
    const fs::path target = fs::read_symlink(path, error);
    if (error) {
      break;
    }
    path = path.parent_path() / target;
  }
  return path;
}

/// Gives `file` the owner and the mode of `old`, as far as this user and this file system can.
void inherit_access(const Descriptor& file, const struct stat& old) {
  const bool same_group = fchown(file.get(), old.st_uid, old.st_gid) == 0 ||
                          fchown(file.get(), static_cast<uid_t>(-1), old.st_gid) == 0;
  // Another group gets no more than everyone has.
  const mode_t withheld = same_group ? 0 : S_IRWXG & ~((old.st_mode & S_IRWXO) << 3U);
  fchmod(file.get(), old.st_mode & access_bits & ~withheld);
}

}  // namespace

AtomicFile::AtomicFile(fs::path path, std::uint64_t expected_bytes) : path_(std::move(path)) {
  struct stat old {};
  const bool replaces = stat(path_.c_str(), &old) == 0;
  if (!replaces && errno != ENOENT) {
    throw_write_error(path_, errno);
  }
  target_ = follow_links(path_);
  if (!target_.has_filename() || (replaces && !S_ISREG(old.st_mode))) {
    throw FileError("cannot write {}: it is not a regular file; give the path of a file",
                    path_.string());
  }
  const fs::path folder = target_.has_parent_path() ? target_.parent_path() : ".";
  std::random_device random;
  temporary_path_ = folder / fmt::format(".kamerton-{:08x}{:08x}.tmp", random(), random());

  const mode_t mode = replaces ? old.st_mode & S_IRWXU : usual_mode;
  file_ = Descriptor(open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
  if (!can_link || file_.get() < 0 || access(link_source(file_).c_str(), F_OK) != 0) {
    const int number = open(temporary_path_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
    if (number < 0) {
      throw_write_error(path_, errno);
    }
    file_ = Descriptor(number);
    has_temporary_name_ = true;
  }
  if (replaces) {
    inherit_access(file_, old);
  }
  try {
    require_disk_space(file_, path_, expected_bytes);
  } catch (...) {
    unlink(temporary_path_.c_str());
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
  if (std::rename(temporary_path_.c_str(), target_.c_str()) != 0) {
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

void require_not_input(const fs::path& output, std::span<const fs::path> inputs) {
  for (const fs::path& input : inputs) {
    if (std::error_code ignored;
        fs::equivalent(input == "-" ? "/dev/stdin" : input, output, ignored)) {
      throw ArgumentError("{} is the input {}; give the output another name", output.string(),
                          input == "-" ? "on stdin" : input.string());
    }
  }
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
