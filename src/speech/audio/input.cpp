#include "speech/audio/input.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

#include "base/atomic_file.h"
#include "base/environment.h"
#include "base/error.h"

namespace kamerton::speech {
namespace {

constexpr std::size_t max_kept_bytes = std::size_t{1} << 20;
constexpr std::size_t block_bytes = std::size_t{64} << 10;

[[noreturn]] void throw_read_error(std::string_view source, int error_number) {
  throw FileError("cannot read {}: {}; check the path", source, system_message(error_number));
}

}  // namespace

AudioInput::AudioInput(std::string name, Descriptor file, std::optional<std::uint64_t> size)
    : name_(std::move(name)), file_(std::move(file)), size_(size) {}

AudioInput AudioInput::open(const std::string& path) {
  std::string name = path == "-" ? "stdin" : path;
  Descriptor file(path == "-" ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                              : ::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status {};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) {
    throw_read_error(name, errno);
  }
  if (S_ISREG(status.st_mode)) {
    return {std::move(name), std::move(file), status.st_size};
  }
  if (S_ISFIFO(status.st_mode) || S_ISSOCK(status.st_mode)) {
    return {std::move(name), std::move(file), std::nullopt};
  }
  throw FileError("{} is {}; give a recording in a file or a pipe", name,
                  S_ISDIR(status.st_mode) ? "a folder" : "a terminal or another device");
}

AudioInput AudioInput::copy_of(std::string_view bytes, std::string name) {
  Descriptor file = create_memory_file();
  write_all(file, name, std::as_bytes(std::span(bytes)));
  return {std::move(name), std::move(file), bytes.size()};
}

std::size_t AudioInput::read(std::uint64_t offset, std::span<char> bytes) {
  std::size_t done = 0;
  while (done < bytes.size()) {
    const std::size_t count = read_some(offset + done, bytes.subspan(done));
    if (count == 0) {
      break;
    }
    done += count;
  }
  return done;
}

std::string AudioInput::peek(std::uint64_t offset, std::size_t count) {
  const std::uint64_t end = size_.value_or(max_kept_bytes);
  std::string bytes(offset < end ? std::min<std::uint64_t>(count, end - offset) : 0, '\0');
  bytes.resize(read(offset, bytes));
  return bytes;
}

void AudioInput::spool() {
  if (size_) {
    return;
  }
  KAMERTON_ASSERT(consumed_ == kept_.size());
  const std::string_view folder = environment_variable("TMPDIR");
  std::string path = fmt::format("{}/kamerton-XXXXXX", folder.empty() ? P_tmpdir : folder);
  Descriptor copy(mkostemp(path.data(), O_CLOEXEC));
  if (copy.get() < 0) {
    throw_write_error(path, errno);
  }
  unlink(path.c_str());
  write_all(copy, path, std::as_bytes(std::span(kept_)));
  std::vector<char> block(block_bytes);
  while (const std::size_t count = read_next(block)) {
    write_all(copy, path, std::as_bytes(std::span(block).first(count)));
  }
  *this = AudioInput(name_, std::move(copy), consumed_);
}

std::size_t AudioInput::read_some(std::uint64_t offset, std::span<char> bytes) {
  if (size_) {
    const ssize_t count =
        pread(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0) {
      throw_read_error(name_, errno);
    }
    return count;
  }
  if (offset >= max_kept_bytes) {
    return offset == consumed_ ? read_next(bytes) : 0;
  }
  while (kept_.size() <= offset) {
    std::vector<char> block(std::min(block_bytes, max_kept_bytes - kept_.size()));
    const std::size_t count = read_next(block);
    if (count == 0) {
      return 0;
    }
    kept_.append(block.data(), count);
  }
  return kept_.copy(bytes.data(), bytes.size(), offset);
}

std::size_t AudioInput::read_next(std::span<char> bytes) {
  const std::size_t count = read_pipe(file_, bytes, name_);
  consumed_ += count;
  return count;
}

Descriptor create_memory_file() {
  // Termux builds for an Android whose C library has no function for it.
  Descriptor file(static_cast<int>(syscall(SYS_memfd_create, "kamerton-audio", MFD_CLOEXEC)));
  if (file.get() < 0) {
    throw ResourceError("cannot create a file in memory: {}", system_message(errno));
  }
  return file;
}

std::size_t read_pipe(const Descriptor& pipe, std::span<char> bytes, std::string_view source) {
  while (true) {
    if (const ssize_t count = read(pipe.get(), bytes.data(), bytes.size()); count >= 0) {
      return count;
    }
    if (errno != EINTR) {
      throw_read_error(source, errno);
    }
  }
}

}  // namespace kamerton::speech
