#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/gpu/launcher.h"
#include "backends/gpu/vulkan/api.h"

namespace kamerton::gpu::vulkan {

/// What a physical device offers. Asking for it starts nothing.
class Adapter {
 public:
  /// Why the kernels cannot run on it, if so.
  static std::optional<std::string> find_obstacle(const vk::raii::PhysicalDevice& device);

  Adapter(std::shared_ptr<const Instance> instance, vk::raii::PhysicalDevice device);

  [[nodiscard]] const Traits& traits() const { return traits_; }
  /// Defines the macros that dialect.glsl takes from the device.
  [[nodiscard]] const std::string& macros() const { return macros_; }
  [[nodiscard]] const vk::PhysicalDeviceLimits& limits() const { return limits_; }
  [[nodiscard]] bool requires_subgroup_size() const { return requires_subgroup_size_; }
  [[nodiscard]] const std::shared_ptr<const Instance>& instance() const { return instance_; }
  [[nodiscard]] std::uint32_t queue_family() const { return queue_family_; }
  [[nodiscard]] const vk::PhysicalDeviceMemoryProperties& memory() const { return memory_; }
  /// What this process may still take, if the driver tells.
  [[nodiscard]] std::optional<std::uint64_t> free_bytes() const;

  /// With one queue, and every feature that the traits promise.
  [[nodiscard]] vk::raii::Device create_device() const;

 private:
  void read_properties();
  void read_matrix_shape();
  [[nodiscard]] int count_compute_units() const;
  [[nodiscard]] bool holds_weights(std::uint32_t heap) const;

  std::shared_ptr<const Instance> instance_;
  vk::raii::PhysicalDevice device_;
  Traits traits_;
  std::string macros_;
  vk::PhysicalDeviceLimits limits_;
  vk::PhysicalDeviceMemoryProperties memory_;
  bool requires_subgroup_size_ = false;
  std::uint32_t queue_family_ = 0;
};

}  // namespace kamerton::gpu::vulkan
