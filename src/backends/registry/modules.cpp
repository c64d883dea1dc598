#include "backends/registry/modules.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "backends/module.h"
#include "base/build_id.h"
#include "base/error.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view module_prefix = "libkamerton-";

/// The file that this code is in: the C library in lib/, or else a program in bin/.
fs::path own_file(std::error_code& error) {
  Dl_info info{};
  const bool in_library = dladdr(&module_prefix, &info) != 0 &&
                          fs::path(info.dli_fname).filename().string().starts_with("libkamerton.");
  return in_library ? fs::canonical(info.dli_fname, error)
                    : fs::read_symlink("/proc/self/exe", error);
}

}  // namespace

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
  const fs::path file = own_file(error);
  if (!error) {
    folders.push_back(file.parent_path().parent_path() / "lib" / "kamerton");
  }
  return folders;
}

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

Module::Module(fs::path path, std::string_view needs)
    : path_(std::move(path)), library_(dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (library_ == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the C library keeps this message per thread.
    throw DeviceError("{}; install {}", dlerror(), needs);
  }
  const std::string_view id =
      function<decltype(kamerton_module_build_id)>("kamerton_module_build_id")();
  if (id != build_id()) {
    throw DeviceError("{} is from build {}, but this program is {}; rebuild or reinstall both",
                      path_.string(), id, build_id());
  }
}

void* Module::address_of(const char* name) const {
  void* address = dlsym(library_, name);
  if (address == nullptr) {
    throw DeviceError("{} is not a Kamerton module: it lacks {}; remove it", path_.string(), name);
  }
  return address;
}

}  // namespace kamerton
