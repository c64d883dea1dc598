#include "backends/gpu/vulkan/pipeline.h"

#include <cstring>
#include <span>

namespace kamerton::gpu::vulkan {
namespace {

struct SavedHeader {
  Signature signature;
  std::size_t spirv_words = 0;
};

template <typename Value>
void append(std::string& bytes, std::span<Value> values) {
  bytes.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
}

}  // namespace

Pipeline::Pipeline(const Connection& connection, const Shader& shader, std::string_view cached)
    : signature_(shader.signature) {
  const vk::raii::Device& device = connection.device();
  const Adapter& adapter = connection.adapter();
  const vk::raii::ShaderModule module(device, vk::ShaderModuleCreateInfo{}.setCode(shader.spirv));
  const vk::raii::PipelineCache cache(
      device, {.initialDataSize = cached.size(), .pInitialData = cached.data()});
  const vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups{
      .requiredSubgroupSize = static_cast<std::uint32_t>(adapter.traits().subgroup_sizes[0])};
  pipeline_ = device.createComputePipeline(
      cache, {.stage = {.pNext = adapter.requires_subgroup_size() ? &subgroups : nullptr,
                        .flags = vk::PipelineShaderStageCreateFlagBits::eRequireFullSubgroups,
                        .stage = vk::ShaderStageFlagBits::eCompute,
                        .module = *module,
                        .pName = "main"},
              .layout = connection.layout()});
  if (cached.empty()) {
    const SavedHeader header{signature_, shader.spirv.size()};
    const std::vector data = cache.getData();
    append(saved_, std::span(&header, 1));
    append(saved_, std::span(shader.spirv));
    append(saved_, std::span(data));
  }
}

// CachedBinary has checked that these are the bytes that this release saved.
std::shared_ptr<Pipeline> Pipeline::restore(const Connection& connection, std::string_view saved) {
  SavedHeader header;
  std::memcpy(&header, saved.data(), sizeof(header));
  Shader shader{std::vector<std::uint32_t>(header.spirv_words), header.signature};
  const std::size_t spirv_bytes = std::span(shader.spirv).size_bytes();
  std::memcpy(shader.spirv.data(), saved.data() + sizeof(header), spirv_bytes);
  return connection.create<Pipeline>(connection, shader,
                                     saved.substr(sizeof(header) + spirv_bytes));
}

}  // namespace kamerton::gpu::vulkan
