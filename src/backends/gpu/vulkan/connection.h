#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "backends/gpu/vulkan/adapter.h"

namespace kamerton::gpu::vulkan {

/// A logical device and its one queue. Any thread may use it.
class Connection {
 public:
  explicit Connection(const Adapter& adapter);

  [[nodiscard]] const Adapter& adapter() const { return adapter_; }
  [[nodiscard]] const vk::raii::Device& device() const { return device_; }
  /// Of every kernel: no descriptors, and `argument_bytes` of push constants.
  [[nodiscard]] vk::PipelineLayout layout() const { return *layout_; }

  /// Returns the submission's number. They count from 1, and finish in order.
  std::uint64_t submit(vk::CommandBuffer commands);
  /// Throws DeviceError if the device is lost or stops making progress, and from then on at once.
  void wait_for(std::uint64_t submission);
  /// It has work that may never finish, which a driver would wait for if it were destroyed.
  [[nodiscard]] bool is_stuck() const { return stuck_; }

  /// For an object that work may be using: it is never destroyed once the device is stuck.
  template <typename Object, typename... Arguments>
  [[nodiscard]] std::shared_ptr<Object> create(Arguments&&... arguments) const {
    auto object = std::make_unique<Object>(std::forward<Arguments>(arguments)...);
    return {object.release(), [this](Object* own) {
              if (!is_stuck()) {
                std::default_delete<Object>()(own);
              }
            }};
  }

 private:
  const Adapter& adapter_;
  vk::raii::Device device_;
  vk::raii::Queue queue_;
  vk::raii::PipelineLayout layout_;
  vk::raii::Semaphore finished_;  ///< Holds the number of the last submission that is done.
  std::mutex submitting_;
  std::uint64_t submitted_ = 0;
  std::atomic<bool> stuck_ = false;
};

}  // namespace kamerton::gpu::vulkan
