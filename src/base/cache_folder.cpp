#include "base/cache_folder.h"

#include <utility>

#include "base/environment.h"

namespace kamerton {

std::filesystem::path cache_folder() {
  for (const auto& [name, below] : {std::pair("XDG_CACHE_HOME", ""), std::pair("HOME", ".cache")}) {
    if (const std::string_view value = environment_variable(name); !value.empty()) {
      return std::filesystem::path(value) / below / "kamerton";
    }
  }
  return {};
}

}  // namespace kamerton
