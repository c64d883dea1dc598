#include "backends/gpu/vulkan/adapter.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

namespace kamerton::gpu::vulkan {
namespace {

using Features =
    vk::StructureChain<vk::PhysicalDeviceFeatures2, vk::PhysicalDeviceVulkan11Features,
                       vk::PhysicalDeviceVulkan12Features, vk::PhysicalDeviceVulkan13Features>;

Features features_of(const vk::raii::PhysicalDevice& device) {
  return device
      .getFeatures2<vk::PhysicalDeviceFeatures2, vk::PhysicalDeviceVulkan11Features,
                    vk::PhysicalDeviceVulkan12Features, vk::PhysicalDeviceVulkan13Features>();
}

template <typename Properties>
Properties properties_of(const vk::raii::PhysicalDevice& device) {
  return device.getProperties2<vk::PhysicalDeviceProperties2, Properties>()
      .template get<Properties>();
}

/// The features that every kernel may use, by name.
auto needed_among(Features& features) {
  auto& core = features.get<vk::PhysicalDeviceFeatures2>().features;
  auto& one = features.get<vk::PhysicalDeviceVulkan11Features>();
  auto& two = features.get<vk::PhysicalDeviceVulkan12Features>();
  auto& three = features.get<vk::PhysicalDeviceVulkan13Features>();
  return std::to_array<std::pair<std::string_view, vk::Bool32*>>({
      {"shaderInt64", &core.shaderInt64},
      {"shaderInt16", &core.shaderInt16},
      {"storageBuffer16BitAccess", &one.storageBuffer16BitAccess},
      {"storageBuffer8BitAccess", &two.storageBuffer8BitAccess},
      {"shaderInt8", &two.shaderInt8},
      {"scalarBlockLayout", &two.scalarBlockLayout},
      {"shaderSubgroupExtendedTypes", &two.shaderSubgroupExtendedTypes},
      {"timelineSemaphore", &two.timelineSemaphore},
      {"bufferDeviceAddress", &two.bufferDeviceAddress},
      {"vulkanMemoryModel", &two.vulkanMemoryModel},
      {"vulkanMemoryModelDeviceScope", &two.vulkanMemoryModelDeviceScope},
      {"subgroupSizeControl", &three.subgroupSizeControl},
      {"computeFullSubgroups", &three.computeFullSubgroups},
      {"shaderIntegerDotProduct", &three.shaderIntegerDotProduct},
      {"maintenance4", &three.maintenance4},
  });
}

bool has_halves(const vk::raii::PhysicalDevice& device) {
  return features_of(device).get<vk::PhysicalDeviceVulkan12Features>().shaderFloat16 != 0;
}

/// One that draws nothing, if there is any: a desktop's frames then do not wait in line behind us.
std::uint32_t find_queue_family(const vk::raii::PhysicalDevice& device) {
  const std::vector families = device.getQueueFamilyProperties();
  const auto merit = [](const vk::QueueFamilyProperties& family) {
    return std::pair(static_cast<bool>(family.queueFlags & vk::QueueFlagBits::eCompute),
                     !(family.queueFlags & vk::QueueFlagBits::eGraphics));
  };
  return static_cast<std::uint32_t>(std::ranges::max_element(families, {}, merit) -
                                    families.begin());
}

}  // namespace

std::optional<std::string> Adapter::find_obstacle(const vk::raii::PhysicalDevice& device) {
  const vk::PhysicalDeviceProperties properties = device.getProperties();
  if (properties.apiVersion < VK_API_VERSION_1_3) {
    return "its driver is older than Vulkan 1.3";
  }
  Features features = features_of(device);
  for (const auto& [name, present] : needed_among(features)) {
    if (*present == 0) {
      return fmt::format("it lacks {}", name);
    }
  }
  using enum vk::SubgroupFeatureFlagBits;
  constexpr vk::SubgroupFeatureFlags operations = eArithmetic | eClustered | eShuffle | eVote;
  const auto subgroups = properties_of<vk::PhysicalDeviceSubgroupProperties>(device);
  if ((subgroups.supportedOperations & operations) != operations) {
    return "its subgroups lack arithmetic, clusters, shuffles or votes";
  }
  if (properties.limits.maxPushConstantsSize < argument_bytes) {
    return fmt::format("it has fewer than {} bytes of push constants", argument_bytes);
  }
  return std::nullopt;
}

Adapter::Adapter(std::shared_ptr<const Instance> instance, vk::raii::PhysicalDevice device)
    : instance_(std::move(instance)),
      device_(std::move(device)),
      memory_(device_.getMemoryProperties()),
      queue_family_(find_queue_family(device_)) {
  for (const vk::ExtensionProperties& extension : device_.enumerateDeviceExtensionProperties()) {
    traits_.extensions.emplace_back(extension.extensionName.data());
  }
  read_properties();
  read_matrix_shape();
  traits_.compute_units = count_compute_units();
  for (std::uint32_t heap = 0; heap < memory_.memoryHeapCount; ++heap) {
    traits_.global_bytes += holds_weights(heap) ? memory_.memoryHeaps[heap].size : 0;
  }
}

void Adapter::read_properties() {
  const vk::PhysicalDeviceProperties core = device_.getProperties();
  const auto one = properties_of<vk::PhysicalDeviceVulkan11Properties>(device_);
  const auto two = properties_of<vk::PhysicalDeviceVulkan12Properties>(device_);
  const auto three = properties_of<vk::PhysicalDeviceVulkan13Properties>(device_);
  limits_ = core.limits;
  traits_.language = Language::glsl;
  traits_.name = core.deviceName.data();
  traits_.uuid = fmt::format("{:02x}", fmt::join(one.deviceUUID, ""));
  traits_.vendor_id = core.vendorID;
  traits_.is_gpu = core.deviceType != vk::PhysicalDeviceType::eCpu;
  traits_.integrated = core.deviceType != vk::PhysicalDeviceType::eDiscreteGpu;
  traits_.driver =
      fmt::format("{} {}, Vulkan {}.{}", two.driverName.data(), two.driverInfo.data(),
                  VK_API_VERSION_MAJOR(core.apiVersion), VK_API_VERSION_MINOR(core.apiVersion));
  traits_.local_bytes = limits_.maxComputeSharedMemorySize;
  traits_.largest_buffer = std::min(one.maxMemoryAllocationSize, three.maxBufferSize);
  traits_.fuses = true;
  traits_.integer_dots =
      three.integerDotProduct4x8BitPackedSignedAccelerated != 0 || !traits_.is_gpu;

  // Where there is a choice, fewer lanes leave each more registers: 32 on RDNA, and 16 on Intel.
  requires_subgroup_size_ =
      static_cast<bool>(three.requiredSubgroupSizeStages & vk::ShaderStageFlagBits::eCompute);
  const std::uint32_t subgroup = requires_subgroup_size_
                                     ? std::clamp(16U, three.minSubgroupSize, three.maxSubgroupSize)
                                     : one.subgroupSize;
  traits_.subgroup_sizes = {static_cast<int>(subgroup)};
  traits_.largest_work_group =
      std::min({limits_.maxComputeWorkGroupInvocations, limits_.maxComputeWorkGroupSize[0],
                requires_subgroup_size_ ? subgroup * three.maxComputeWorkgroupSubgroups : ~0U});

  const bool halves = has_halves(device_);
  const auto apart = [](vk::ShaderFloatControlsIndependence independence) {
    return independence != vk::ShaderFloatControlsIndependence::eNone;
  };
  macros_ = fmt::format(
      "#define SUBGROUP {}\n#define KEEPS_INFINITIES {}\n#define KEEPS_SMALL_HALVES {:d}\n"
      "#define ROUNDS_HALVES_TO_EVEN {:d}\n",
      subgroup, two.shaderSignedZeroInfNanPreserveFloat32,
      halves && two.shaderDenormPreserveFloat16 != 0 && apart(two.denormBehaviorIndependence),
      halves && two.shaderRoundingModeRTEFloat16 != 0 && apart(two.roundingModeIndependence));
}

// Headers from before 2023, such as Debian 12's, have no cooperative matrices.
void Adapter::read_matrix_shape() {
#ifdef VK_KHR_cooperative_matrix
  if (!traits_.has(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME) || !has_halves(device_)) {
    return;
  }
  using Matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR;
  const bool offered = device_.getFeatures2<vk::PhysicalDeviceFeatures2, Matrices>()
                           .get<Matrices>()
                           .cooperativeMatrix != 0;
  const auto subgroup = static_cast<std::uint32_t>(traits_.subgroup_sizes[0]);
  // lavapipe offers them with 16 lanes too, and crashes.
  if (!offered || (!traits_.is_gpu && subgroup != 8)) {
    return;
  }
  using enum vk::ComponentTypeKHR;
  const auto fits = [](std::uint32_t side) { return side == 8 || side == 16; };
  for (const auto& kind : device_.getCooperativeMatrixPropertiesKHR()) {
    const MatrixShape shape{static_cast<int>(kind.MSize), static_cast<int>(kind.NSize),
                            static_cast<int>(kind.KSize)};
    if (kind.scope == vk::ScopeKHR::eSubgroup && kind.AType == eFloat16 && kind.BType == eFloat16 &&
        kind.CType == eFloat32 && kind.ResultType == eFloat32 && fits(kind.MSize) &&
        fits(kind.NSize) && fits(kind.KSize) && kind.NSize <= subgroup) {
      traits_.matrices = std::max(traits_.matrices.value_or(shape), shape);
    }
  }
#endif
}

/// Vulkan itself does not tell. Intel's drivers have no extension that does, so theirs is a guess.
int Adapter::count_compute_units() const {
  if (traits_.has(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) {
    return static_cast<int>(
        properties_of<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV>(device_).shaderSMCount);
  }
  if (traits_.has(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) {
    return static_cast<int>(
        properties_of<vk::PhysicalDeviceShaderCoreProperties2AMD>(device_).activeComputeUnitCount);
  }
  return traits_.integrated ? 8 : 24;
}

/// An integrated GPU's heaps are all one memory. Of a card's, only the largest of its own counts:
/// another is the host's window into it.
bool Adapter::holds_weights(std::uint32_t heap) const {
  const auto merit = [](const vk::MemoryHeap& candidate) {
    return std::pair(static_cast<bool>(candidate.flags & vk::MemoryHeapFlagBits::eDeviceLocal),
                     candidate.size);
  };
  const std::span heaps(memory_.memoryHeaps.data(), memory_.memoryHeapCount);
  return traits_.integrated || &heaps[heap] == &*std::ranges::max_element(heaps, {}, merit);
}

std::optional<std::uint64_t> Adapter::free_bytes() const {
  if (!traits_.has(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME)) {
    return std::nullopt;
  }
  using Budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT;
  const Budget budget =
      device_.getMemoryProperties2<vk::PhysicalDeviceMemoryProperties2, Budget>().get<Budget>();
  std::uint64_t bytes = 0;
  for (std::uint32_t heap = 0; heap < memory_.memoryHeapCount; ++heap) {
    if (holds_weights(heap)) {
      bytes += budget.heapBudget[heap] - std::min(budget.heapBudget[heap], budget.heapUsage[heap]);
    }
  }
  return bytes;
}

vk::raii::Device Adapter::create_device() const {
  Features features;
  for (const auto& [name, wanted] : needed_among(features)) {
    *wanted = VK_TRUE;
  }
  features.get<vk::PhysicalDeviceVulkan12Features>().shaderFloat16 =
      static_cast<vk::Bool32>(has_halves(device_));
  void* chain = &features.get<vk::PhysicalDeviceFeatures2>();
  std::vector<const char*> extensions;
#ifdef VK_KHR_cooperative_matrix
  vk::PhysicalDeviceCooperativeMatrixFeaturesKHR matrices{.pNext = chain,
                                                          .cooperativeMatrix = VK_TRUE};
  if (traits_.matrices) {
    extensions.push_back(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
    chain = &matrices;
  }
#endif
  const float priority = 0.5F;
  const auto queue =
      vk::DeviceQueueCreateInfo{.queueFamilyIndex = queue_family_}.setQueuePriorities(priority);
  return {device_,
          vk::DeviceCreateInfo{.pNext = chain}.setQueueCreateInfos(queue).setPEnabledExtensionNames(
              extensions)};
}

}  // namespace kamerton::gpu::vulkan
