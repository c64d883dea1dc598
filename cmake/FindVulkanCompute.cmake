# What the Vulkan launcher needs to be built: VulkanCompute::Headers, and VulkanCompute::Compiler,
# which is shaderc. The loader is opened at run time. VulkanCompute_ROOT names a prefix that has newer
# ones than the system.

find_path(VulkanCompute_INCLUDE_DIR vulkan/vulkan_raii.hpp)
find_path(VulkanCompute_COMPILER_INCLUDE_DIR shaderc/shaderc.hpp)
find_library(VulkanCompute_COMPILER NAMES shaderc_shared shaderc NAMES_PER_DIR)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(VulkanCompute
  REQUIRED_VARS VulkanCompute_INCLUDE_DIR VulkanCompute_COMPILER_INCLUDE_DIR VulkanCompute_COMPILER)

if(VulkanCompute_FOUND AND NOT TARGET VulkanCompute::Headers)
  add_library(VulkanCompute::Headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(VulkanCompute::Headers INTERFACE "${VulkanCompute_INCLUDE_DIR}")
  add_library(VulkanCompute::Compiler INTERFACE IMPORTED GLOBAL)
  target_include_directories(VulkanCompute::Compiler INTERFACE
    "${VulkanCompute_COMPILER_INCLUDE_DIR}")
  # Debian 12's shared library lacks the parts of glslang that it calls, and cannot be loaded.
  cmake_path(GET VulkanCompute_COMPILER PARENT_PATH folder)
  if(EXISTS "${folder}/libOGLCompiler.a" AND EXISTS "${folder}/libshaderc_combined.a")
    target_link_libraries(VulkanCompute::Compiler INTERFACE
      "$<LINK_GROUP:RESCAN,shaderc_combined,glslang,MachineIndependent,GenericCodeGen,OSDependent,OGLCompiler,HLSL,SPIRV,SPIRV-Tools-opt,SPIRV-Tools>")
  else()
    target_link_libraries(VulkanCompute::Compiler INTERFACE "${VulkanCompute_COMPILER}")
  endif()
endif()
