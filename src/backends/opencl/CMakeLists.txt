# Kernels travel as source, which the device's driver compiles.
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*)
set(embed_script "${PROJECT_SOURCE_DIR}/cmake/EmbedKernels.cmake")
add_custom_command(OUTPUT sources.cpp
  COMMAND "${CMAKE_COMMAND}" -DOUTPUT=sources.cpp "-DFILES=${kernel_sources}" -P "${embed_script}"
  DEPENDS ${kernel_sources} "${embed_script}"
  VERBATIM)

add_library(kamerton-opencl MODULE
  attention.cpp binary_cache.cpp context.cpp device.cpp driver.cpp experts.cpp layout.cpp
  linear.cpp matrix.cpp module.cpp product.cpp queue.cpp recurrent.cpp resources.cpp rows.cpp
  selector.cpp settings.cpp sources.cpp stage.cpp step.cpp)
target_compile_definitions(kamerton-opencl PRIVATE CL_TARGET_OPENCL_VERSION=120)
target_link_libraries(kamerton-opencl PRIVATE
  kamerton::backend OpenCL::Headers PkgConfig::XXHASH ${CMAKE_DL_LIBS})
target_link_options(kamerton-opencl PRIVATE -Wl,--no-undefined)
set_target_properties(kamerton-opencl PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${KAMERTON_MODULE_DIRECTORY}")
