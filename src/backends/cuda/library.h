#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <string>

namespace kamerton::cuda {

/// One of NVIDIA's libraries, opened by name so that the module loads without it. It stays open.
class Library {
 public:
  explicit Library(const std::string& name)
      : handle_(dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) {}

  /// Returns false if the library or the function is absent.
  template <typename Function>
  bool find(Function*& function, const char* name) const {
    function = handle_ != nullptr ? reinterpret_cast<Function*>(dlsym(handle_, name)) : nullptr;
    return function != nullptr;
  }

  /// The file that a function was really loaded from. Empty if it is absent.
  [[nodiscard]] std::string path_of(const char* name) const {
    void* address = handle_ != nullptr ? dlsym(handle_, name) : nullptr;
    Dl_info info{};
    std::error_code unknown;
    return address != nullptr && dladdr(address, &info) != 0
               ? std::filesystem::canonical(info.dli_fname, unknown).string()
               : "";
  }

 private:
  void* handle_;
};

inline constexpr const char* driver_library = "libcuda.so.1";

}  // namespace kamerton::cuda
