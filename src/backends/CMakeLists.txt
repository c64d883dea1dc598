kamerton_library(backend
  SOURCES backend.cpp energy_meter.cpp offload_request.cpp packed_batch.cpp rounds.cpp
  PUBLIC kamerton::program kamerton::tuning)
add_subdirectory(reference)
add_subdirectory(cpu)
add_subdirectory(xdna)
add_subdirectory(registry)

kamerton_find_cuda()
if(KAMERTON_CUDA_ENABLED)
  add_subdirectory(cuda)
endif()

kamerton_optional_part(KAMERTON_OPENCL "the OpenCL back end" OpenCLHeaders opencl-c-headers)
kamerton_optional_part(KAMERTON_VULKAN "the Vulkan back end" VulkanCompute
  "libvulkan-dev and libshaderc-dev")
if(KAMERTON_OPENCL_ENABLED OR KAMERTON_VULKAN_ENABLED)
  add_subdirectory(gpu)
endif()
