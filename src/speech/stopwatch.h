#pragma once

#include <chrono>

namespace kamerton::speech {

/// Runs `work`, and returns the seconds that it took.
template <typename Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace kamerton::speech
