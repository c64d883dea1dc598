#include "backends/registry/registry.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <iterator>
#include <map>
#include <utility>

#include "backends/cpu/device.h"
#include "backends/module.h"
#include "backends/reference/device.h"
#include "base/build_id.h"
#include "base/error.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view module_prefix = "libkamerton-";
constexpr std::string_view default_module = "cuda";

std::vector<fs::path> default_module_folders() {
  std::vector<fs::path> folders;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing in Kamerton changes the environment.
  if (const char* variable = std::getenv("KAMERTON_MODULE_PATH")) {
    for (std::string_view rest = variable; !rest.empty();) {
      const std::string_view folder = rest.substr(0, rest.find(':'));
      folders.emplace_back(folder);
      rest.remove_prefix(std::min(rest.size(), folder.size() + 1));
    }
    return folders;
  }
  std::error_code error;
  const fs::path executable = fs::read_symlink("/proc/self/exe", error);
  if (!error) {
    folders.push_back(executable.parent_path().parent_path() / "lib" / "kamerton");
  }
  return folders;
}

/// Module files by name. An earlier folder hides a later one's module of the same name.
std::map<std::string, fs::path> find_modules(std::span<const fs::path> folders) {
  std::map<std::string, fs::path> modules;
  for (const fs::path& folder : folders) {
    std::error_code absent;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
      const std::string stem = entry.path().stem().string();
      if (stem.starts_with(module_prefix) && entry.path().extension() == ".so") {
        modules.try_emplace(stem.substr(module_prefix.size()), entry.path());
      }
    }
  }
  return modules;
}

template <typename Function>
Function* find_function(void* library, const char* name, const fs::path& path) {
  void* address = dlsym(library, name);
  if (address == nullptr) {
    throw DeviceError("{} is not a Kamerton module: it lacks {}; remove it", path.string(), name);
  }
  return reinterpret_cast<Function*>(address);
}

std::vector<std::unique_ptr<Device>> open_module(const fs::path& path) {
  // Never closed: drivers leave threads and exit handlers behind, and errors thrown by a module
  // point into its code.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the C library keeps this message per thread.
    throw DeviceError("{}; install the device's driver and run-time libraries", dlerror());
  }
  const std::string_view module_id = find_function<decltype(kamerton_module_build_id)>(
      library, "kamerton_module_build_id", path)();
  if (module_id != build_id()) {
    throw DeviceError("{} is from build {}, but this program is {}; rebuild or reinstall both",
                      path.string(), module_id, build_id());
  }
  std::vector<std::unique_ptr<Device>> devices;
  find_function<decltype(kamerton_module_devices)>(library, "kamerton_module_devices",
                                                   path)(devices);
  return devices;
}

/// "CUDA0" comes from "cuda".
std::string module_of(std::string_view device) {
  std::string name(device.substr(0, device.find_first_of("0123456789")));
  std::ranges::transform(name, name.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  return name;
}

bool equal_ignoring_case(std::string_view left, std::string_view right) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::equal(left, right, {}, lower, lower);
}

}  // namespace

DeviceRegistry::DeviceRegistry() : DeviceRegistry(default_module_folders()) {}

DeviceRegistry::DeviceRegistry(std::vector<fs::path> module_folders)
    : module_folders_(std::move(module_folders)) {
  devices_.push_back(cpu::make_device());
  devices_.push_back(reference::make_device());
}

std::vector<const Device*> DeviceRegistry::all() {
  load_modules();
  std::vector<const Device*> devices;
  devices.reserve(devices_.size());
  for (const auto& device : devices_) {
    devices.push_back(device.get());
  }
  return devices;
}

std::span<const ModuleFailure> DeviceRegistry::failures() {
  load_modules();
  return failures_;
}

std::vector<const Device*> DeviceRegistry::default_gpus() {
  load_modules(default_module);
  std::vector<const Device*> gpus;
  for (const auto& device : devices_) {
    if (module_of(device->info().name) == default_module) {
      gpus.push_back(device.get());
    }
  }
  return gpus;
}

const Device& DeviceRegistry::find(std::string_view name) {
  if (find_loaded(name) == nullptr) {
    load_modules(module_of(name));
  }
  if (find_loaded(name) == nullptr) {
    load_modules();
  }
  if (const Device* device = find_loaded(name)) {
    return *device;
  }
  std::vector<std::string_view> names;
  names.reserve(devices_.size());
  for (const auto& device : devices_) {
    names.push_back(device->info().name);
  }
  std::string reasons;
  for (const auto& [module, reason] : failures_) {
    reasons += fmt::format(" (the {} module failed: {})", module, reason);
  }
  throw DeviceError("there is no usable device '{}'{}; choose one of: {}", name, reasons,
                    fmt::join(names, ", "));
}

const Device* DeviceRegistry::find_loaded(std::string_view name) const {
  const auto found = std::ranges::find_if(
      devices_, [&](const auto& device) { return equal_ignoring_case(device->info().name, name); });
  return found == devices_.end() ? nullptr : found->get();
}

void DeviceRegistry::load_modules(std::string_view only) {
  for (const auto& [name, path] : find_modules(module_folders_)) {
    if ((!only.empty() && name != only) || !opened_.insert(name).second) {
      continue;
    }
    try {
      std::ranges::move(open_module(path), std::back_inserter(devices_));
    } catch (const Error& error) {
      failures_.push_back({name, error.what()});
    }
  }
}

}  // namespace kamerton
