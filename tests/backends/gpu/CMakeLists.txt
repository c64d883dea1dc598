kamerton_test(oneapi_selector
  SOURCES oneapi_selector_test.cpp "${PROJECT_SOURCE_DIR}/src/backends/gpu/oneapi_selector.cpp"
  LIBRARIES kamerton::base)
kamerton_test(pacer
  SOURCES pacer_test.cpp "${PROJECT_SOURCE_DIR}/src/backends/gpu/pacer.cpp"
  LIBRARIES kamerton::backend)

if(TARGET kamerton-vulkan)
  set(sources launcher.cpp vulkan/shader.cpp vulkan/spirv.cpp)
  list(TRANSFORM sources PREPEND "${PROJECT_SOURCE_DIR}/src/backends/gpu/")
  kamerton_test(shader SOURCES shader_test.cpp ${sources}
    LIBRARIES kamerton::base VulkanCompute::Compiler)
endif()

find_package(OpenCLHeaders REQUIRED)

# Stand-ins for what this machine lacks, in lib/stand-ins.
function(kamerton_stand_in name)
  add_library(${name} SHARED ${ARGN})
  target_compile_definitions(${name} PRIVATE CL_TARGET_OPENCL_VERSION=300)
  target_compile_options(${name} PRIVATE -O0)
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(${name} PRIVATE OpenCL::Headers ${CMAKE_DL_LIBS})
  set_target_properties(${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/stand-ins" SKIP_BUILD_RPATH ON)
endfunction()

kamerton_stand_in(android_linker android_linker.cpp)
kamerton_stand_in(no_device_nodes no_device_nodes.cpp)
kamerton_stand_in(vendor_support vendor_support.cpp)
kamerton_stand_in(vendor_driver vendor_driver.cpp)
target_link_libraries(vendor_driver PRIVATE vendor_support)

if(TARGET kamerton-vulkan)
  kamerton_stand_in(vulkan_driver vulkan_driver.cpp)
  target_link_libraries(vulkan_driver PRIVATE VulkanCompute::Headers)
endif()

if(TARGET kamerton-levelzero)
  # The loader refuses a driver that lacks any table, so the unused ones are there, and empty.
  set(empty_tables "")
  foreach(api ze zes zet)
    file(STRINGS "${LevelZero_INCLUDE_DIR}/level_zero/${api}_ddi.h" lines
      REGEX "^${api}Get[A-Za-z]+ProcAddrTable")
    foreach(line IN LISTS lines)
      string(APPEND empty_tables
        "extern \"C\" [[gnu::weak, gnu::visibility(\"default\")]] int ${line}) { return 0; }\n")
    endforeach()
  endforeach()
  file(CONFIGURE OUTPUT empty_tables.cpp CONTENT "${empty_tables}")
  kamerton_stand_in(level_zero_driver
    level_zero_driver.cpp "${CMAKE_CURRENT_BINARY_DIR}/empty_tables.cpp")
  target_link_libraries(level_zero_driver PRIVATE LevelZero::Headers)
endif()
