# Kernels travel as source, which the device's driver compiles.
kamerton_embed(sources.cpp GLOB kernels/* "${PROJECT_SOURCE_DIR}/src/backends/packed_layout.h")

add_library(kamerton_gpu OBJECT
  attention.cpp attention_check.cpp attention_kernels.cpp binary_cache.cpp conformer.cpp context.cpp
  design.cpp device.cpp device_batch.cpp expert_cache.cpp experts.cpp glsl_designs.cpp hadamard.cpp
  index.cpp known_answer.cpp latent.cpp launcher.cpp layout.cpp linear.cpp low_rank.cpp matrix.cpp
  media.cpp oneapi_selector.cpp pacer.cpp product.cpp queue.cpp recurrent.cpp resources.cpp rows.cpp
  selector.cpp settings.cpp stage.cpp streams.cpp support.cpp variants.cpp
  "${CMAKE_CURRENT_BINARY_DIR}/sources.cpp")
target_link_libraries(kamerton_gpu PUBLIC kamerton::backend PkgConfig::XXHASH)
kamerton_use_headers(kamerton_gpu library)
kamerton_join_sources(kamerton_gpu)

# Each launcher is a module of its own, so that neither opens the other's driver.
function(kamerton_launcher name)
  add_library(kamerton-${name} MODULE ${ARGN})
  target_link_libraries(kamerton-${name} PRIVATE kamerton_gpu ${CMAKE_DL_LIBS})
  kamerton_use_headers(kamerton-${name} library)
  kamerton_join_sources(kamerton-${name})
  target_link_options(kamerton-${name} PRIVATE -Wl,--no-undefined)
  set_target_properties(kamerton-${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${KAMERTON_MODULE_DIRECTORY}")
endfunction()

if(KAMERTON_VULKAN_ENABLED)
  kamerton_launcher(vulkan vulkan/adapter.cpp vulkan/api.cpp vulkan/command.cpp
    vulkan/commands.cpp
    vulkan/connection.cpp vulkan/launcher.cpp vulkan/memory.cpp vulkan/module.cpp
    vulkan/pipeline.cpp vulkan/recordings.cpp vulkan/shader.cpp vulkan/spirv.cpp)
  target_link_libraries(kamerton-vulkan PRIVATE VulkanCompute::Headers VulkanCompute::Compiler)
endif()

if(NOT KAMERTON_OPENCL_ENABLED)
  return()
endif()

kamerton_launcher(opencl opencl/driver.cpp opencl/launcher.cpp opencl/module.cpp
  opencl/search.cpp opencl/traits.cpp)
# Only OpenCL 1.2's functions are called. The later headers name what newer drivers can be asked.
target_compile_definitions(kamerton-opencl PRIVATE
  CL_TARGET_OPENCL_VERSION=300 CL_USE_DEPRECATED_OPENCL_1_2_APIS)
target_link_libraries(kamerton-opencl PRIVATE OpenCL::Headers)

kamerton_optional_part(KAMERTON_LEVEL_ZERO "the Level Zero launcher" LevelZero
  "libze-dev and spirv-tools")
if(KAMERTON_LEVEL_ZERO_ENABLED)
  kamerton_launcher(levelzero level_zero/driver.cpp level_zero/launcher.cpp level_zero/module.cpp
    level_zero/spirv.cpp level_zero/stream.cpp level_zero/traits.cpp)
  target_link_libraries(kamerton-levelzero PRIVATE LevelZero::Headers LevelZero::Validator)
endif()
