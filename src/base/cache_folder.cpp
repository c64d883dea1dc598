#include "base/cache_folder.h"

#include <cstdlib>
#include <utility>

namespace kamerton {

std::filesystem::path cache_folder() {
  for (const auto& [name, below] : {std::pair("XDG_CACHE_HOME", ""), std::pair("HOME", ".cache")}) {
    if (const char* value = secure_getenv(name); value != nullptr && *value != '\0') {
      return std::filesystem::path(value) / below / "kamerton";
    }
  }
  return {};
}

}  // namespace kamerton
