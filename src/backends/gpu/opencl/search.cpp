#include "backends/gpu/opencl/search.h"

#include <array>
#include <cstdint>
#include <filesystem>

#include "base/environment.h"
#include "base/error.h"

namespace kamerton::gpu::opencl {
namespace {

namespace fs = std::filesystem;

/// Qualcomm's driver itself, then what any vendor puts in front of its driver.
constexpr std::array vendor_names{"libOpenCL_adreno.so", "libOpenCL.so"};

/// Android's "/system". Empty elsewhere.
fs::path android_root() {
  return environment_variable("ANDROID_ROOT");
}

/// `android_dlextinfo`, which only Android's own headers declare.
struct LinkerRequest {
  static constexpr std::uint64_t use_namespace = 0x200;

  std::uint64_t flags = use_namespace;
  void* reserved_address = nullptr;
  std::size_t reserved_size = 0;
  int relro_descriptor = 0;
  int library_descriptor = 0;
  std::int64_t library_offset = 0;
  void* library_namespace = nullptr;
};

/// From the program or any library that it started with.
template <typename Function>
Function* find_global(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

Library open_in_vendor_namespace(const std::string& name) {
  using FindNamespace = void*(const char*);
  auto* find_namespace = find_global<FindNamespace>("__loader_android_get_exported_namespace");
  if (find_namespace == nullptr) {
    Library("libdl_android.so").find(find_namespace, "android_get_exported_namespace");
  }
  auto* open = find_global<void*(const char*, int, const LinkerRequest*)>("android_dlopen_ext");
  if (find_namespace == nullptr || open == nullptr) {
    throw DeviceError("the linker offers no namespaces");
  }
  const LinkerRequest request{.library_namespace = find_namespace("sphal")};
  if (request.library_namespace == nullptr) {
    throw DeviceError("the linker does not export it");
  }
  return Library(open(name.c_str(), RTLD_NOW | RTLD_LOCAL, &request));
}

}  // namespace

std::string Location::describe() const {
  return in_vendor_namespace ? name + " in the sphal namespace" : name;
}

Library Location::open() const {
  Library library = in_vendor_namespace ? open_in_vendor_namespace(name) : Library(name, RTLD_NOW);
  if (const std::string_view failure = library.failure(); !failure.empty()) {
    throw DeviceError("{}", failure.substr(failure.starts_with(name + ": ") ? name.size() + 2 : 0));
  }
  return library;
}

std::vector<Location> search_order() {
  if (const std::string named(environment_variable("KAMERTON_OPENCL_LIBRARY")); !named.empty()) {
    return {{named}};
  }
  std::vector<Location> order{{"libOpenCL.so.1"}, {"libOpenCL.so"}};
  if (const fs::path system = android_root(); !system.empty()) {
    for (const fs::path& parent : {system.parent_path(), system}) {
      for (const char* name : vendor_names) {
        order.push_back({parent / "vendor" / "lib64" / name});
      }
    }
    for (const char* name : vendor_names) {
      order.push_back({.name = name, .in_vendor_namespace = true});
    }
  } else if (environment_variable("OCL_ICD_VENDORS").empty()) {
    // Containers get NVIDIA's driver without its ICD file.
    order.push_back({"libnvidia-opencl.so.1"});
  }
  return order;
}

std::string_view search_remedy() {
  return android_root().empty() ? "install ocl-icd-libopencl1 and the device's OpenCL driver, or "
                                  "name the driver's library in KAMERTON_OPENCL_LIBRARY"
                                : "name the driver's library in KAMERTON_OPENCL_LIBRARY";
}

}  // namespace kamerton::gpu::opencl
