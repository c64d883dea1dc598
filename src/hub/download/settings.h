#pragma once

#include <filesystem>
#include <string>

namespace kamerton::hub {

/// Where the hub and the caches are. The variables and defaults are those of `huggingface_hub`,
/// and llama.cpp's own variables come before them.
struct Settings {
  /// `token`, unless it is empty, wins over the environment's.
  static Settings from_environment(const std::string& token);

  std::string endpoint;  ///< Without a final slash.
  std::string token;
  std::filesystem::path hub_cache;
  std::filesystem::path converted_cache;
  std::string certificates;  ///< A file of trusted authorities. Empty: the system's.
  long stall_seconds = 30;   ///< A transfer that is silent for so long has failed.
  bool offline = false;
};

}  // namespace kamerton::hub
