#include "backends/gpu/opencl/traits.h"

#include <CL/cl_ext.h>
#include <fmt/ranges.h>

#include <iterator>
#include <sstream>

namespace kamerton::gpu::opencl {
namespace {

template <typename Value>
Value query(cl_device_id device, cl_device_info name) {
  Value value{};
  check(driver().clGetDeviceInfo(device, name, sizeof(value), &value, nullptr),
        "describe a device");
  return value;
}

/// Empty if the driver does not know the question.
template <typename Item>
std::vector<Item> query_list(cl_device_id device, cl_device_info name) {
  std::size_t bytes = 0;
  if (driver().clGetDeviceInfo(device, name, 0, nullptr, &bytes) != CL_SUCCESS) {
    return {};
  }
  std::vector<Item> items(bytes / sizeof(Item));
  driver().clGetDeviceInfo(device, name, items.size() * sizeof(Item), items.data(), nullptr);
  return items;
}

std::string describe(cl_device_id device, cl_device_info name) {
  return query_text(driver().clGetDeviceInfo, device, name);
}

/// OpenCL 2.0 deprecated the question, so a driver may refuse it.
bool is_integrated(cl_device_id device) {
  const auto answer = query_list<cl_bool>(device, CL_DEVICE_HOST_UNIFIED_MEMORY);
  return !answer.empty() && answer.front() != CL_FALSE;
}

int language_version(cl_device_id device) {
  // A device with OpenCL C 3.0 names only the latest version that it has in full.
  const std::string named = describe(device, CL_DEVICE_OPENCL_C_VERSION);
  int latest = named.starts_with("OpenCL C 1.") ? 120 : 200;
  for (const auto& offer : query_list<cl_name_version>(device, CL_DEVICE_OPENCL_C_ALL_VERSIONS)) {
    if (CL_VERSION_MAJOR(offer.version) >= 3) {
      latest = 300;
    }
  }
  return latest;
}

std::vector<std::string> extensions(cl_device_id device) {
  std::istringstream words(describe(device, CL_DEVICE_EXTENSIONS));
  std::vector<std::string> names(std::istream_iterator<std::string>(words), {});
  for (const auto& feature : query_list<cl_name_version>(device, CL_DEVICE_OPENCL_C_FEATURES)) {
    names.emplace_back(feature.name);
  }
  return names;
}

/// A driver with no UUID may give the PCI address, which is what AMD's Vulkan drivers make one of.
std::string uuid_of(cl_device_id device, const Traits& traits) {
  std::vector<cl_uchar> bytes;
  if (traits.has("cl_khr_device_uuid")) {
    bytes = query_list<cl_uchar>(device, CL_DEVICE_UUID_KHR);
  } else if (traits.has("cl_khr_pci_bus_info")) {
    bytes = query_list<cl_uchar>(device, CL_DEVICE_PCI_BUS_INFO_KHR);
  }
  return bytes.size() == CL_UUID_SIZE_KHR ? fmt::format("{:02x}", fmt::join(bytes, "")) : "";
}

}  // namespace

Traits traits_of(cl_device_id device) {
  Traits traits{
      .name = describe(device, CL_DEVICE_NAME),
      .vendor_id = query<cl_uint>(device, CL_DEVICE_VENDOR_ID),
      .is_gpu = (query<cl_device_type>(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU) != 0,
      .driver = describe(device, CL_DEVICE_VERSION) + "; " + describe(device, CL_DRIVER_VERSION),
      .compute_units = static_cast<int>(query<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS)),
      .largest_work_group = query<std::size_t>(device, CL_DEVICE_MAX_WORK_GROUP_SIZE),
      .local_bytes = query<cl_ulong>(device, CL_DEVICE_LOCAL_MEM_SIZE),
      .global_bytes = query<cl_ulong>(device, CL_DEVICE_GLOBAL_MEM_SIZE),
      .integrated = is_integrated(device),
      .largest_buffer = query<cl_ulong>(device, CL_DEVICE_MAX_MEM_ALLOC_SIZE),
      .compiles_source = query<cl_bool>(device, CL_DEVICE_COMPILER_AVAILABLE) != CL_FALSE,
      .fuses = (query<cl_device_fp_config>(device, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_FMA) != 0,
      .language_version = language_version(device),
      .extensions = extensions(device)};
  traits.uuid = uuid_of(device, traits);
  if (query<cl_bool>(device, CL_DEVICE_IMAGE_SUPPORT) != CL_FALSE) {
    traits.largest_image = query<std::size_t>(device, CL_DEVICE_IMAGE_MAX_BUFFER_SIZE);
  }
  if (traits.has("cl_intel_required_subgroup_size")) {
    for (const auto size : query_list<std::size_t>(device, CL_DEVICE_SUB_GROUP_SIZES_INTEL)) {
      traits.subgroup_sizes.push_back(static_cast<int>(size));
    }
  } else if (traits.has("cl_qcom_reqd_sub_group_size")) {
    // The extension calls them "half" and "full", and has no query.
    traits.subgroup_sizes = {64, 128};
  }
  return traits;
}

}  // namespace kamerton::gpu::opencl
