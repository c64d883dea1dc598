#include "speech/audio/input.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/atomic_file.h"
#include "base/environment.h"
#include "base/error.h"

namespace kamerton::speech {
namespace {

constexpr std::size_t kept_bytes = std::size_t{1} << 20;
constexpr std::size_t block_bytes = std::size_t{64} << 10;

[[noreturn]] void throw_read_error(std::string_view source, int error_number) {
  throw FileError("cannot read {}: {}; check the path", source, system_message(error_number));
}

/// One of the system's pipes, or a socket.
class SystemPipe final : public Pipe {
 public:
  SystemPipe(Descriptor file, std::string name) : file_(std::move(file)), name_(std::move(name)) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) {
      throw_read_error(name_, errno);
    }
    interruption_ = Descriptor(ends[0]);
    interrupter_ = Descriptor(ends[1]);
  }

  std::size_t read(std::span<char> bytes) override {
    while (true) {
      std::array<pollfd, 2> sources{{{file_.get(), POLLIN}, {interruption_.get(), POLLIN}}};
      const bool ready = poll(sources.data(), sources.size(), -1) > 0;
      if (sources[1].revents != 0) {
        throw_read_error(name_, ECANCELED);
      }
      if (const ssize_t count = ready ? ::read(file_.get(), bytes.data(), bytes.size()) : -1;
          count >= 0) {
        return count;
      }
      if (errno != EINTR) {
        throw_read_error(name_, errno);
      }
    }
  }

  void interrupt() override { interrupter_ = Descriptor(); }

 private:
  Descriptor file_;
  std::string name_;
  Descriptor interruption_;  ///< It becomes ready when the next is closed.
  Descriptor interrupter_;
};

}  // namespace

bool can_arrive_live(std::string_view start) {
  // Recorders pipe WAV for as long as they run. Other demuxers seek, for an index or a length.
  return start.starts_with("RIFF") && start.find("WAVE", 8) == 8;
}

bool is_finished_recording(std::string_view start) {
  // In its place, recorders write the header's own size, or about 2 or 4 GiB.
  constexpr std::uint32_t longest_header = 256;
  constexpr std::uint32_t least_placeholder = 0x7FFF0000;
  std::uint32_t size = 0;
  std::memcpy(&size, start.substr(4).data(), sizeof size);
  return size > longest_header && size < least_placeholder;
}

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
    return piped(std::make_shared<SystemPipe>(std::move(file), name), name);
  }
  throw FileError("{} is {}; give a recording in a file or a pipe", name,
                  S_ISDIR(status.st_mode) ? "a folder" : "a terminal or another device");
}

AudioInput AudioInput::within(std::shared_ptr<const Storage> storage, std::string_view bytes,
                              std::string name) {
  AudioInput input(std::move(name), Descriptor(), bytes.size());
  input.storage_ = std::move(storage);
  input.stored_ = bytes;
  return input;
}

AudioInput AudioInput::piped(std::shared_ptr<Pipe> pipe, std::string name) {
  AudioInput input(std::move(name), Descriptor(), std::nullopt);
  input.pipe_ = std::move(pipe);
  return input;
}

std::size_t AudioInput::read(std::uint64_t offset, std::span<char> bytes) {
  if (size_ && offset >= *size_) {
    return 0;
  }
  if (storage_) {
    const std::string_view part = stored_.substr(offset, bytes.size());
    part.copy(bytes.data(), part.size());
    // The system maps the neighbours of a page with it, so those before it go again too.
    const std::size_t before = std::min<std::uint64_t>(offset, kept_bytes);
    storage_->release(
        std::as_bytes(std::span(stored_).subspan(offset - before, before + part.size())));
    return part.size();
  }
  if (size_) {
    const ssize_t count =
        pread(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0) {
      throw_read_error(name_, errno);
    }
    return count;
  }
  if (offset < recent_offset_) {
    throw FileError("{} cannot be read from a pipe; save it to a file first", name_);
  }
  while (offset >= recent_offset_ + recent_.size()) {
    if (!pull()) {
      return 0;
    }
  }
  return recent_.copy(bytes.data(), bytes.size(), offset - recent_offset_);
}

std::string AudioInput::peek(std::uint64_t offset, std::size_t count) {
  std::string bytes(count, '\0');
  for (std::size_t done = 0; done < bytes.size();) {
    const std::size_t more = read(offset + done, std::span(bytes).subspan(done));
    done += more;
    if (more == 0) {
      bytes.resize(done);
    }
  }
  return bytes;
}

void AudioInput::spool() {
  if (size_) {
    return;
  }
  KAMERTON_ASSERT(recent_offset_ == 0);
  const std::string_view folder = environment_variable("TMPDIR");
  std::string path = fmt::format("{}/kamerton-XXXXXX", folder.empty() ? P_tmpdir : folder);
  Descriptor copy(mkostemp(path.data(), O_CLOEXEC));
  if (copy.get() < 0) {
    throw_write_error(path, errno);
  }
  unlink(path.c_str());
  std::uint64_t size = 0;
  do {
    write_all(copy, path, std::as_bytes(std::span(recent_)));
    size += recent_.size();
    recent_.clear();
  } while (pull());
  *this = AudioInput(name_, std::move(copy), size);
}

bool AudioInput::pull() {
  if (recent_.size() >= 2 * kept_bytes) {
    recent_.erase(0, kept_bytes);
    recent_offset_ += kept_bytes;
  }
  std::array<char, block_bytes> block;
  const std::size_t count = pipe_->read(block);
  recent_.append(block.data(), count);
  return count > 0;
}

}  // namespace kamerton::speech
