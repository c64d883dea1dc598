#include "speech/audio/ffmpeg/library.h"

#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <utility>

namespace kamerton::speech::ffmpeg {
namespace {

thread_local std::string* captured = nullptr;

// NOLINTNEXTLINE(bugprone-exception-escape): an exception must not pass through the library.
void on_log(void* source, int level, const char* format, std::va_list arguments) noexcept {
  if (captured == nullptr) {
    av_log_default_callback(source, level, format, arguments);
  } else if (level <= AV_LOG_ERROR && captured->empty()) {
    std::array<char, 256> line{};
    std::vsnprintf(line.data(), line.size(), format, arguments);
    captured->assign(line.data(), std::strcspn(line.data(), "\n"));
  }
}

}  // namespace

std::optional<double> to_seconds(std::int64_t time, AVRational unit) {
  if (time == AV_NOPTS_VALUE || unit.den == 0) {
    return std::nullopt;
  }
  return static_cast<double>(time) * av_q2d(unit);
}

std::string describe(int status) {
  std::array<char, AV_ERROR_MAX_STRING_SIZE> text{};
  av_strerror(status, text.data(), text.size());
  return text.data();
}

LogCapture::LogCapture(std::string& complaint) : outer_(std::exchange(captured, &complaint)) {
  static std::once_flag once;
  std::call_once(once, av_log_set_callback, on_log);
}

LogCapture::~LogCapture() {
  captured = outer_;
}

}  // namespace kamerton::speech::ffmpeg
