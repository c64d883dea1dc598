#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "backends/gpu/vulkan/connection.h"
#include "backends/gpu/vulkan/shader.h"

namespace kamerton::gpu::vulkan {

/// One kernel in the device's own code.
class Pipeline {
 public:
  /// Throws vk::SystemError if the driver refuses it.
  Pipeline(const Connection& connection, const Shader& shader, std::string_view cached = {});

  /// Takes what `saved` gave in an earlier run.
  static std::shared_ptr<Pipeline> restore(const Connection& connection, std::string_view saved);

  [[nodiscard]] vk::Pipeline get() const { return *pipeline_; }
  [[nodiscard]] const Signature& signature() const { return signature_; }
  /// The signature, the SPIR-V and the driver's own cache, once. Empty for a restored one.
  [[nodiscard]] std::string take_saved() { return std::move(saved_); }

 private:
  vk::raii::Pipeline pipeline_ = nullptr;
  Signature signature_;
  std::string saved_;
};

}  // namespace kamerton::gpu::vulkan
