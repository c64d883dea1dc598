#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kamerton {

/// See DeviceRegistry's constructor.
std::vector<std::filesystem::path> default_module_folders();

/// Module files by name. An earlier folder hides a later one's module of the same name.
std::map<std::string, std::filesystem::path> find_modules(
    std::span<const std::filesystem::path> folders);

/// A module of this build. It is never closed: drivers leave threads and exit handlers behind, and
/// errors thrown by a module point into its code. Its functions throw DeviceError.
class Module {
 public:
  /// `needs` is what to install if the libraries that the module links are missing.
  explicit Module(std::filesystem::path path,
                  std::string_view needs = "the device's driver and run-time libraries");

  template <typename Function>
  [[nodiscard]] Function* function(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  [[nodiscard]] void* address_of(const char* name) const;

  std::filesystem::path path_;
  void* library_;
};

}  // namespace kamerton
