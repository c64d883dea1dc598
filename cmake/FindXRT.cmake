# Finds the core of AMD's run-time library, as XRT::coreutil. XRT's own package file fails unless
# its FPGA libraries are installed too.

# Versions that lack this header are too old for an NPU.
find_path(XRT_INCLUDE_DIR xrt/experimental/xrt_version.h
  HINTS ENV XILINX_XRT PATHS /opt/xilinx/xrt PATH_SUFFIXES include)
find_library(XRT_LIBRARY xrt_coreutil
  HINTS ENV XILINX_XRT PATHS /opt/xilinx/xrt PATH_SUFFIXES lib lib64)
find_path(XRT_UUID_INCLUDE_DIR uuid/uuid.h)
find_library(XRT_UUID_LIBRARY uuid)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(XRT
  REQUIRED_VARS XRT_LIBRARY XRT_INCLUDE_DIR XRT_UUID_LIBRARY XRT_UUID_INCLUDE_DIR)

if(XRT_FOUND AND NOT TARGET XRT::headers)
  add_library(XRT::headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(XRT::headers INTERFACE "${XRT_INCLUDE_DIR}" "${XRT_UUID_INCLUDE_DIR}")
  target_link_libraries(XRT::headers INTERFACE "${XRT_UUID_LIBRARY}")
  add_library(XRT::coreutil SHARED IMPORTED GLOBAL)
  set_target_properties(XRT::coreutil PROPERTIES
    IMPORTED_LOCATION "${XRT_LIBRARY}" INTERFACE_LINK_LIBRARIES XRT::headers)
endif()
