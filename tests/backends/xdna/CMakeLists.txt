kamerton_test(npu_system SOURCES system_state_test.cpp LIBRARIES kamerton::xdna)

if(NOT TARGET kamerton-xdna)
  return()
endif()

# It has the real library's name, so that LD_LIBRARY_PATH puts it under the very module that ships.
add_library(xrt_double SHARED double/array.cpp double/xrt.cpp)
target_include_directories(xrt_double PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(xrt_double PRIVATE XRT::headers)
set_source_files_properties(double/array.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast;-fopenmp-simd")
set_target_properties(xrt_double PROPERTIES
  OUTPUT_NAME xrt_coreutil SOVERSION 2 CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/xrt-double")

kamerton_test(npu
  SOURCES npu_test.cpp
  LIBRARIES kamerton::cpu kamerton::npu kamerton_conformance xrt_double)
# XRT's setup script puts the real library in LD_LIBRARY_PATH, which must not win here.
target_link_options(npu_test PRIVATE -Wl,--disable-new-dtags)
