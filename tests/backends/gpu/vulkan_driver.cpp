// A Vulkan driver that hands its work to the one at KAMERTON_TEST_VULKAN_DRIVER, and shows that as
// a card. When the device is destroyed, it prints how much was recorded and submitted.
//
//   KAMERTON_TEST_LOST_AT=N      The device is lost from its N-th submission on.
//   KAMERTON_TEST_SILENT_AT=N    That submission and the later ones never finish. Time passes at
//                                once, so a wait with no limit is an abort instead of a hang.
//   KAMERTON_TEST_UNBUILDABLE=S  No pipeline is built whose SPIR-V has that name in it.
//   KAMERTON_TEST_MOST_PINNED=N  Only so many allocations can be mapped at a time.

#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <string_view>

namespace {

const char* variable(const char* name) {
  return std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing changes the environment.
}

template <typename Function>
Function real_export(const char* name) {
  static void* const driver = dlopen(variable("KAMERTON_TEST_VULKAN_DRIVER"), RTLD_NOW);
  return reinterpret_cast<Function>(dlsym(driver, name));
}

/// The driver's function that `Own` replaces.
template <auto Own>
decltype(Own) real = nullptr;

std::atomic<long> recordings = 0;
std::atomic<long> submissions = 0;
thread_local bool last_module_builds = true;

bool reaches(long count, const char* name) {
  const char* number = variable(name);
  return number != nullptr && count >= std::strtol(number, nullptr, 10);
}

bool is_lost() {
  return reaches(submissions, "KAMERTON_TEST_LOST_AT");
}

bool is_silent() {
  return reaches(submissions, "KAMERTON_TEST_SILENT_AT");
}

void refuse_to_hang(bool waits_for_ever) {
  if (waits_for_ever && is_silent()) {
    std::fputs("stand-in: this call would never return\n", stderr);
    std::abort();
  }
}

void get_properties(VkPhysicalDevice device, VkPhysicalDeviceProperties* properties) {
  real<get_properties>(device, properties);
  properties->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
}

VkResult create_module(VkDevice device, const VkShaderModuleCreateInfo* info,
                       const VkAllocationCallbacks* allocator, VkShaderModule* module) {
  const char* name = variable("KAMERTON_TEST_UNBUILDABLE");
  const std::string_view code(reinterpret_cast<const char*>(info->pCode), info->codeSize);
  last_module_builds = name == nullptr || code.find(name) == std::string_view::npos;
  return real<create_module>(device, info, allocator, module);
}

VkResult create_pipelines(VkDevice device, VkPipelineCache cache, std::uint32_t count,
                          const VkComputePipelineCreateInfo* infos,
                          const VkAllocationCallbacks* allocator, VkPipeline* pipelines) {
  return last_module_builds
             ? real<create_pipelines>(device, cache, count, infos, allocator, pipelines)
             : VK_ERROR_UNKNOWN;
}

std::mutex pinning;
std::set<VkDeviceMemory> pinned;

VkResult map_memory(VkDevice device, VkDeviceMemory memory, VkDeviceSize offset, VkDeviceSize size,
                    VkMemoryMapFlags flags, void** bytes) {
  const std::scoped_lock lock(pinning);
  if (reaches(std::ssize(pinned), "KAMERTON_TEST_MOST_PINNED")) {
    return VK_ERROR_OUT_OF_HOST_MEMORY;
  }
  pinned.insert(memory);
  return real<map_memory>(device, memory, offset, size, flags, bytes);
}

void free_memory(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks* allocator) {
  const std::scoped_lock lock(pinning);
  pinned.erase(memory);
  real<free_memory>(device, memory, allocator);
}

VkResult begin_recording(VkCommandBuffer buffer, const VkCommandBufferBeginInfo* info) {
  ++recordings;
  return real<begin_recording>(buffer, info);
}

VkResult wait_for_queue(VkQueue queue) {
  refuse_to_hang(true);
  return real<wait_for_queue>(queue);
}

VkResult submit(VkQueue queue, std::uint32_t count, const VkSubmitInfo* infos, VkFence fence) {
  const bool was_lost = is_lost();
  ++submissions;
  if (!is_lost() && !is_silent()) {
    return real<submit>(queue, count, infos, fence);
  }
  real<wait_for_queue>(queue);  // The real driver must be idle when its memory is freed.
  return was_lost ? VK_ERROR_DEVICE_LOST : VK_SUCCESS;
}

VkResult read_counter(VkDevice device, VkSemaphore semaphore, std::uint64_t* value) {
  return is_lost() ? VK_ERROR_DEVICE_LOST : real<read_counter>(device, semaphore, value);
}

VkResult wait_for_counters(VkDevice device, const VkSemaphoreWaitInfo* info,
                           std::uint64_t timeout) {
  constexpr std::uint64_t hour = 3'600'000'000'000;
  refuse_to_hang(timeout > hour);
  return is_lost() ? VK_ERROR_DEVICE_LOST
                   : real<wait_for_counters>(device, info, is_silent() ? 0 : timeout);
}

VkResult wait_for_device(VkDevice device) {
  refuse_to_hang(true);
  return real<wait_for_device>(device);
}

void destroy_device(VkDevice device, const VkAllocationCallbacks* allocator) {
  refuse_to_hang(true);
  std::fprintf(stderr, "info: stand-in: %ld recordings, %ld submissions\n", recordings.load(),
               submissions.load());
  real<destroy_device>(device, allocator);
}

PFN_vkVoidFunction replace(std::string_view name, PFN_vkVoidFunction function);

PFN_vkVoidFunction find_device_function(VkDevice device, const char* name) {
  return replace(name, real<find_device_function>(device, name));
}

template <auto Own>
PFN_vkVoidFunction in_place_of(PFN_vkVoidFunction function) {
  real<Own> = reinterpret_cast<decltype(Own)>(function);
  return reinterpret_cast<PFN_vkVoidFunction>(Own);
}

PFN_vkVoidFunction replace(std::string_view name, PFN_vkVoidFunction function) {
  static const std::map<std::string_view, PFN_vkVoidFunction (*)(PFN_vkVoidFunction)> own{
      {"vkBeginCommandBuffer", in_place_of<begin_recording>},
      {"vkCreateComputePipelines", in_place_of<create_pipelines>},
      {"vkCreateShaderModule", in_place_of<create_module>},
      {"vkDestroyDevice", in_place_of<destroy_device>},
      {"vkDeviceWaitIdle", in_place_of<wait_for_device>},
      {"vkFreeMemory", in_place_of<free_memory>},
      {"vkGetDeviceProcAddr", in_place_of<find_device_function>},
      {"vkGetPhysicalDeviceProperties", in_place_of<get_properties>},
      {"vkGetSemaphoreCounterValue", in_place_of<read_counter>},
      {"vkMapMemory", in_place_of<map_memory>},
      {"vkQueueSubmit", in_place_of<submit>},
      {"vkQueueWaitIdle", in_place_of<wait_for_queue>},
      {"vkWaitSemaphores", in_place_of<wait_for_counters>}};
  const auto found = own.find(name);
  return function != nullptr && found != own.end() ? found->second(function) : function;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the loader asks for these names.
extern "C" [[gnu::visibility("default")]] VkResult vk_icdNegotiateLoaderICDInterfaceVersion(
    std::uint32_t* version) {
  return real_export<VkResult (*)(std::uint32_t*)>(__func__)(version);
}

extern "C" [[gnu::visibility("default")]] PFN_vkVoidFunction vk_icdGetInstanceProcAddr(
    VkInstance instance, const char* name) {
  return replace(name, real_export<PFN_vkGetInstanceProcAddr>(__func__)(instance, name));
}
// NOLINTEND(readability-identifier-naming)
