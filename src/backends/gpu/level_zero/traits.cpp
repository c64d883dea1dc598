#include "backends/gpu/level_zero/traits.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <span>

#include "backends/gpu/intel.h"

namespace kamerton::gpu::level_zero {
namespace {

/// Intel's `ze_intel_device_module_dp_exp_properties_t`. A driver without it leaves it as it is.
struct DotProducts {
  static constexpr std::uint32_t systolic = 2;

  std::uint32_t type = 0x00030013;
  void* next = nullptr;
  std::uint32_t flags = 0;
};

template <typename Properties, typename Object>
Properties query(ze_result_t (*function)(Object, Properties*), Object object,
                 ze_structure_type_t type, void* extension = nullptr) {
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the driver fills it in.
  Properties properties{type, extension};
  check(function(object, &properties), "describe a device");
  return properties;
}

std::vector<std::string> extensions(ze_device_handle_t device) {
  DotProducts dot_products;
  const auto module = query(loader().zeDeviceGetModuleProperties, device,
                            ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES, &dot_products);
  // Every Intel GPU that Level Zero reaches has these.
  std::vector<std::string> names{"cl_khr_subgroups", "cl_intel_subgroups",
                                 "cl_intel_subgroups_short", "cl_intel_required_subgroup_size"};
  if ((module.flags & ZE_DEVICE_MODULE_FLAG_FP16) != 0) {
    names.emplace_back("cl_khr_fp16");
  }
  if ((module.flags & ZE_DEVICE_MODULE_FLAG_DP4A) != 0) {
    names.emplace_back("cl_khr_integer_dot_product");
  }
  if ((dot_products.flags & DotProducts::systolic) != 0) {
    names.emplace_back(intel::xmx);
  }
  return names;
}

}  // namespace

ze_device_properties_t properties_of(ze_device_handle_t device) {
  return query(loader().zeDeviceGetProperties, device, ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES);
}

Traits traits_of(ze_driver_handle_t driver, ze_device_handle_t device) {
  const Loader& ze = loader();
  const ze_device_properties_t general = properties_of(device);
  const auto compute =
      query(ze.zeDeviceGetComputeProperties, device, ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES);
  const std::uint32_t version =
      query(ze.zeDriverGetProperties, driver, ZE_STRUCTURE_TYPE_DRIVER_PROPERTIES).driverVersion;
  Traits traits{.name = general.name,
                .uuid = fmt::format("{:02x}", fmt::join(general.uuid.id, "")),
                .vendor_id = general.vendorId,
                .is_gpu = general.type == ZE_DEVICE_TYPE_GPU,
                .driver = fmt::format("Level Zero; {:#x}", version),
                .compute_units = static_cast<int>(general.numSlices * general.numSubslicesPerSlice *
                                                  general.numEUsPerSubslice),
                .largest_work_group = compute.maxTotalGroupSize,
                .local_bytes = compute.maxSharedLocalMemory,
                .integrated = (general.flags & ZE_DEVICE_PROPERTY_FLAG_INTEGRATED) != 0,
                .largest_buffer = general.maxMemAllocSize,
                .fuses = true,  // As every Intel GPU does.
                .language_version = 300,
                .extensions = extensions(device)};
  for (const std::uint32_t size : std::span(compute.subGroupSizes, compute.numSubGroupSizes)) {
    traits.subgroup_sizes.push_back(static_cast<int>(size));
  }
  // Buffers come from the first kind of memory.
  const auto memories =
      list(ze_device_memory_properties_t{ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES},
           ze.zeDeviceGetMemoryProperties, device);
  traits.global_bytes = memories.empty() ? 0 : memories.front().totalSize;
  return traits;
}

}  // namespace kamerton::gpu::level_zero
