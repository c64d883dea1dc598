#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "formats/diagnosis.h"
#include "speech/audio/decoder.h"
#include "speech/sample_source.h"

namespace kamerton::speech {
namespace {

/// Containers that hold their own media. Playlists and scripts (hls, dash, concat) name other files
/// and addresses, which ffmpeg would open.
constexpr const char* containers =
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,tta,"
    "w64,wav,wv";

static_assert(sample_rate == 16000);

/// No word of this comes from outside. The input is opened by a name, rather than read as a pipe,
/// because an MP4 file may keep its index at the end.
// clang-format off
constexpr std::array<const char*, 22> command{
    "ffmpeg", "-nostdin", "-loglevel", "error",
    "-protocol_whitelist", "file", "-format_whitelist", containers, "-i", "file:/proc/self/fd/0",
    "-map", "0:a:0", "-ac", "1", "-rematrix_maxval", "1", "-ar", "16000", "-f", "f32le", "pipe:1",
    nullptr};
// clang-format on

/// Returns an `errno` value.
int spawn(pid_t& process, const std::array<const Descriptor*, 3>& standard_files) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  int number = 0;
  for (const Descriptor* file : standard_files) {
    posix_spawn_file_actions_adddup2(&actions, file->get(), number++);
  }
#ifdef __GLIBC__
  // A server's sockets would otherwise stay open for as long as ffmpeg runs.
  posix_spawn_file_actions_addclosefrom_np(&actions, number);
#endif
  // In a group of its own, it outlasts the Ctrl-C that only asks a server to finish its work.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawnp(&process, command[0], &actions, &attributes,
                                 const_cast<char* const*>(command.data()), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

class FfmpegDecoder final : public Decoder {
 public:
  explicit FfmpegDecoder(std::string name) : name_(std::move(name)) {}

  ~FfmpegDecoder() override {
    if (process_ > 0) {
      kill(process_, SIGKILL);
      wait();
    }
  }

  /// False if there is no such program.
  bool start(const Descriptor& input) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) {
      throw ResourceError("cannot make a pipe for ffmpeg: {}", system_message(errno));
    }
    samples_ = Descriptor(ends[0]);
    const Descriptor output(ends[1]);
    pid_t process = 0;
    const int error = spawn(process, {&input, &output, &messages_});
    if (error != 0 && error != ENOENT) {
      throw ResourceError("cannot start ffmpeg: {}", system_message(error));
    }
    process_ = error == 0 ? process : 0;
    return error == 0;
  }

  [[nodiscard]] int rate() const override { return sample_rate; }

  std::size_t read(std::span<float> samples) override {
    const std::span bytes(reinterpret_cast<char*>(samples.data()), samples.size_bytes());
    std::size_t done = 0;
    while (const std::size_t count = read_pipe(samples_, bytes.subspan(done), name_)) {
      done += count;
      if (done % sizeof(float) == 0) {
        return done / sizeof(float);
      }
    }
    if (process_ > 0) {
      check_end();
    }
    return 0;
  }

 private:
  /// True if it succeeded.
  bool wait() {
    int status = 0;
    while (waitpid(process_, &status, 0) < 0 && errno == EINTR) {
    }
    process_ = 0;
    return status == 0;
  }

  /// The first line that it wrote, less the name of its part and of its input.
  [[nodiscard]] std::string complaint() const {
    std::string text(1024, '\0');
    text.resize(std::max<ssize_t>(pread(messages_.get(), text.data(), text.size(), 0), 0));
    text = text.substr(0, text.find('\n'));
    for (const std::string_view label_end : {"] ", "fd/0: "}) {
      if (const std::size_t found = text.find(label_end); found != std::string::npos) {
        text.erase(0, found + label_end.size());
      }
    }
    return text;
  }

  void check_end() {
    const bool succeeded = wait();
    const std::string reason = complaint();
    if (succeeded) {
      // Browsers' recordings end in the middle of a block, and lose nothing by it.
      if (!reason.empty()) {
        log::warning("{} may be damaged: ffmpeg says {}", name_, quote(reason));
      }
    } else if (reason.find("matches no streams") != std::string::npos) {
      throw FileError("{} has no audio track", name_);
    } else if (reason.find("not on whitelist") != std::string::npos) {
      throw FileError("{} is a playlist or another kind of file that is not a recording", name_);
    } else {
      throw FileError("{} is damaged or is not a recording: ffmpeg says {}", name_, quote(reason));
    }
  }

  std::string name_;
  Descriptor messages_ = create_memory_file();
  Descriptor samples_;
  pid_t process_ = 0;
};

}  // namespace

std::unique_ptr<Decoder> decode_with_ffmpeg(AudioInput& input) {
  auto decoder = std::make_unique<FfmpegDecoder>(input.name());
  return decoder->start(input.descriptor()) ? std::move(decoder) : nullptr;
}

}  // namespace kamerton::speech
