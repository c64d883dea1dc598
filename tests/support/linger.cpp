// Preloaded into llama.cpp's programs, it holds their exit until every other thread sleeps.

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

namespace {

bool another_thread_runs() {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string status;
    std::getline(std::ifstream(task.path() / "stat"), status);
    // The state follows the thread's name, which is in brackets.
    const bool runs = status.find(") R ") != std::string::npos;
    if (runs && task.path().filename() != std::to_string(gettid())) {
      return true;
    }
  }
  return false;
}

[[gnu::destructor]] void linger() {
  constexpr int most_rounds = 500;
  constexpr int quiet_rounds = 3;
  for (int round = 0, quiet = 0; round < most_rounds && quiet < quiet_rounds; ++round) {
    usleep(10'000);
    quiet = another_thread_runs() ? 0 : quiet + 1;
  }
}

}  // namespace
