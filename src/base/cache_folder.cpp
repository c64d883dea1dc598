#include "base/cache_folder.h"

#include <utility>

#include "base/environment.h"

namespace kamerton {
namespace {

std::filesystem::path own_folder(const char* variable, const char* in_home) {
  for (const auto& [name, below] : {std::pair(variable, ""), std::pair("HOME", in_home)}) {
    if (const std::string_view value = environment_variable(name); !value.empty()) {
      return std::filesystem::path(value) / below / "kamerton";
    }
  }
  return {};
}

}  // namespace

std::filesystem::path cache_folder() {
  return own_folder("XDG_CACHE_HOME", ".cache");
}

std::filesystem::path state_folder() {
  return own_folder("XDG_STATE_HOME", ".local/state");
}

}  // namespace kamerton
