# Kernels travel as source, which the device's driver compiles.
kamerton_embed(source_entries "" kernels/*)
configure_file(sources.cpp.in sources.cpp @ONLY)

add_library(kamerton-opencl MODULE
  attention.cpp binary_cache.cpp context.cpp device.cpp experts.cpp layout.cpp
  linear.cpp matrix.cpp module.cpp product.cpp queue.cpp recurrent.cpp resources.cpp rows.cpp
  known_answer.cpp selector.cpp settings.cpp stage.cpp step.cpp variants.cpp
  "${CMAKE_CURRENT_BINARY_DIR}/sources.cpp")
target_sources(kamerton-opencl PRIVATE launcher.cpp
  cl/driver.cpp cl/launcher.cpp cl/traits.cpp)
# Only OpenCL 1.2's functions are called. The later headers name what newer drivers can be asked.
target_compile_definitions(kamerton-opencl PRIVATE
  CL_TARGET_OPENCL_VERSION=300 CL_USE_DEPRECATED_OPENCL_1_2_APIS)
target_link_libraries(kamerton-opencl PRIVATE
  kamerton::backend OpenCL::Headers PkgConfig::XXHASH ${CMAKE_DL_LIBS})
target_link_options(kamerton-opencl PRIVATE -Wl,--no-undefined)
set_target_properties(kamerton-opencl PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${KAMERTON_MODULE_DIRECTORY}")
