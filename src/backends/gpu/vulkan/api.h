#pragma once

#include <string_view>
#include <utility>

#define VULKAN_HPP_NO_STRUCT_CONSTRUCTORS
#define VULKAN_HPP_ENABLE_DYNAMIC_LOADER_TOOL 0
#define VULKAN_HPP_NO_SPACESHIP_OPERATOR
#include <vulkan/vulkan_raii.hpp>

namespace kamerton::gpu::vulkan {

/// Throws ResourceError if memory ran out, and DeviceError otherwise.
[[noreturn]] void fail_to(std::string_view action, const vk::SystemError& error);

/// Makes calls to Vulkan, and words their failure. `action` completes "Vulkan cannot".
template <typename Calls>
decltype(auto) try_to(std::string_view action, Calls&& calls) {
  try {
    return std::forward<Calls>(calls)();
  } catch (const vk::SystemError& error) {
    fail_to(action, error);
  }
}

/// The loader, and through it every driver. Throws DeviceError if there is none.
class Instance {
 public:
  Instance();

  [[nodiscard]] const vk::raii::Instance& get() const { return instance_; }

 private:
  vk::raii::Context context_;
  vk::raii::Instance instance_;
};

}  // namespace kamerton::gpu::vulkan
