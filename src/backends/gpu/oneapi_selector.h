#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kamerton::gpu {

/// What a value of ONEAPI_DEVICE_SELECTOR, such as "level_zero:gpu;opencl:0,1;!*:cpu", leaves of
/// one API's devices.
class OneApiSelector {
 public:
  /// `api` is "opencl" or "level_zero". An empty `text` admits everything. Throws ArgumentError.
  OneApiSelector(std::string_view text, std::string_view api);

  /// False if the API's driver need not even be opened.
  [[nodiscard]] bool admits_any() const;
  [[nodiscard]] bool admits(int index, bool is_gpu) const;

 private:
  // Each is "*", a number or a type.
  std::vector<std::string> accepted_;
  std::vector<std::string> discarded_;
};

}  // namespace kamerton::gpu
