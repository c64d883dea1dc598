#include "backends/gpu/level_zero/driver.h"

#include "backends/library.h"
#include "base/error.h"

namespace kamerton::gpu::level_zero {
namespace {

Loader open_loader() {
  constexpr std::string_view remedy =
      "for an Intel GPU, install libze1 and Intel's compute runtime";
  const Library library("libze_loader.so.1", RTLD_NOW);
  if (!library.failure().empty()) {
    throw DeviceError("{}; {}", library.failure(), remedy);
  }
  Loader opened;
  opened.path = library.path_of("zeInit");
#define KAMERTON_FIND(function)                                              \
  if (!library.find(opened.function, #function)) {                           \
    throw DeviceError("{} lacks {}; update libze1", opened.path, #function); \
  }
  KAMERTON_LEVEL_ZERO_FUNCTIONS(KAMERTON_FIND)
#undef KAMERTON_FIND
  if (const ze_result_t result = opened.zeInit(ZE_INIT_FLAG_GPU_ONLY);
      result != ZE_RESULT_SUCCESS) {
    throw DeviceError("{} finds no GPU (error {:#x}); {}, and join the group render", opened.path,
                      static_cast<unsigned>(result), remedy);
  }
  return opened;
}

}  // namespace

const Loader& loader() {
  static const Loader opened = open_loader();
  return opened;
}

void check(ze_result_t result, std::string_view action) {
  if (result == ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY ||
      result == ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY) {
    throw ResourceError("Level Zero has too little memory to {}; lower -c, -ub or -ngl", action);
  }
  if (result != ZE_RESULT_SUCCESS) {
    throw DeviceError(
        "Level Zero failed to {} (error {:#x}); see `kamerton doctor`, or use another -dev", action,
        static_cast<unsigned>(result));
  }
}

}  // namespace kamerton::gpu::level_zero
