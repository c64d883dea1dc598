#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/backend.h"

namespace kamerton {

/// A back-end module that is installed but offers no device.
struct ModuleFailure {
  std::string module;  ///< "cuda".
  std::string reason;
};

/// Owns this machine's devices, so it must outlive their stages. Modules are opened only when a
/// call needs them: asking for the CPU never touches a GPU driver. One thread at a time may use it.
class DeviceRegistry {
 public:
  /// Looks for modules in $KAMERTON_MODULE_PATH (folders separated by colons) if that is set, and
  /// otherwise in ../lib/kamerton beside the executable.
  DeviceRegistry();
  explicit DeviceRegistry(std::vector<std::filesystem::path> module_folders);

  [[nodiscard]] const Device& cpu() const { return *devices_.front(); }

  /// Every usable device: the CPU, the reference, then those of the modules.
  [[nodiscard]] std::vector<const Device*> all();
  /// Those that need not be named: see `why_only_by_name`.
  [[nodiscard]] std::vector<const Device*> usual();
  [[nodiscard]] std::span<const ModuleFailure> failures();
  /// The GPUs that take a model when no device is named. They come from one back end, since
  /// another may offer the same cards again, and its driver would slow every start.
  [[nodiscard]] std::vector<const Device*> default_gpus();

  /// Looks a device up by name, in any letter case. Throws DeviceError, with the reason, if there
  /// is no such usable device.
  [[nodiscard]] const Device& find(std::string_view name);

 private:
  [[nodiscard]] const Device* find_loaded(std::string_view name) const;
  /// Opens the module of that name, or else every one.
  void load_modules(std::string_view only = {});

  std::vector<std::filesystem::path> module_folders_;
  std::set<std::string> opened_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::vector<ModuleFailure> failures_;
};

}  // namespace kamerton
