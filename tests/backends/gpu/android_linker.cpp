// Android's linker, to be preloaded. Its "sphal" namespace searches $ANDROID_ROOT/../vendor/lib64,
// for a library and for the one that the vendor's driver needs, which plain `dlopen` cannot find.

#include <dlfcn.h>

#include <cstdint>
#include <cstring>
#include <string>

#include "base/environment.h"

namespace {

int sphal = 0;

/// A field of `android_dlextinfo`, by its offset in the NDK's 64-bit ABI.
template <typename Value>
Value field(const char* request, std::size_t offset) {
  Value value{};
  std::memcpy(static_cast<void*>(&value), request + offset, sizeof(value));
  return value;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// NOLINTNEXTLINE(bugprone-reserved-identifier): it is the linker's name.
void* __loader_android_get_exported_namespace(const char* name) {
  return std::string_view(name) == "sphal" ? &sphal : nullptr;
}

void* android_dlopen_ext(const char* name, int flags, const char* request) {
  constexpr std::uint64_t use_namespace = 0x200;
  if (field<std::uint64_t>(request, 0) != use_namespace || field<void*>(request, 40) != &sphal) {
    return dlopen(name, flags);
  }
  const std::string folder =
      std::string(kamerton::environment_variable("ANDROID_ROOT")) + "/../vendor/lib64/";
  dlopen((folder + "libvendor_support.so").c_str(), flags);
  return dlopen((folder + name).c_str(), flags);
}
}
#pragma GCC visibility pop
