#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <string>

namespace kamerton {

/// A vendor's library, opened by name so that a module loads without it. It stays open, since
/// drivers leave threads and exit handlers behind.
class Library {
 public:
  explicit Library(const std::string& name, int binding = RTLD_LAZY)
      : handle_(dlopen(name.c_str(), binding | RTLD_LOCAL)),
        // NOLINTNEXTLINE(concurrency-mt-unsafe): the C library keeps this message per thread.
        failure_(handle_ == nullptr ? dlerror() : "") {}

  /// Why it could not be opened, or nothing.
  [[nodiscard]] const std::string& failure() const { return failure_; }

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
  std::string failure_;
};

}  // namespace kamerton
