#include "backends/registry/registry.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <iterator>
#include <utility>

#include "backends/cpu/device.h"
#include "backends/module.h"
#include "backends/reference/device.h"
#include "backends/registry/modules.h"
#include "backends/registry/npu.h"
#include "backends/registry/only_by_name.h"
#include "base/error.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view default_module = "cuda";

std::vector<std::unique_ptr<Device>> open_devices(const fs::path& path) {
  std::vector<std::unique_ptr<Device>> devices;
  Module(path).function<decltype(kamerton_module_devices)>("kamerton_module_devices")(devices);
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
  devices_.push_back(cpu::make_device(cpu::usable_instruction_sets(),
                                      [folders = module_folders_] { return open_npu(folders); }));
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

std::vector<const Device*> DeviceRegistry::usual() {
  std::vector<const Device*> devices = all();
  std::erase_if(devices, [](const Device* device) { return !why_only_by_name(*device).empty(); });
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
    if (name == npu_module || (!only.empty() && name != only) || !opened_.insert(name).second) {
      continue;
    }
    try {
      std::ranges::move(open_devices(path), std::back_inserter(devices_));
    } catch (const ArgumentError&) {
      throw;
    } catch (const Error& error) {
      failures_.push_back({name, error.what()});
    }
  }
}

}  // namespace kamerton
