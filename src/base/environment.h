#pragma once

#include <cstdlib>
#include <string_view>

namespace kamerton {

/// Empty if it is not set.
inline std::string_view environment_variable(const char* name) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing in Kamerton changes the environment.
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace kamerton
