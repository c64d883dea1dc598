#include "backends/cpu/offload_link.h"

#include "base/log.h"

namespace kamerton::cpu {

MatrixOffload* OffloadLink::get() {
  std::call_once(opened_, [&] {
    try {
      if (!open_) {
        throw DeviceError("this device has no NPU");
      }
      offload_ = open_();
    } catch (const Error& error) {
      give_up(error);
    }
  });
  return failed_ ? nullptr : offload_.get();
}

void OffloadLink::give_up(const Error& error) {
  if (!failed_.exchange(true)) {
    log::warning("xdna2: the CPU takes over: {}; see `kamerton doctor`", error.what());
  }
}

}  // namespace kamerton::cpu
