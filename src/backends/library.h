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
      : Library(dlopen(name.c_str(), binding | RTLD_LOCAL)) {}
  /// Takes what a function like `dlopen` has just returned.
  explicit Library(void* handle)
      : handle_(handle),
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
    return path_at(handle_ != nullptr ? dlsym(handle_, name) : nullptr);
  }

  /// The file that is mapped at an address. Empty if none is.
  static std::string path_at(const void* address) {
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
