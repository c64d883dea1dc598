# What `doctor` must be able to explain on a machine without XRT is in the core.
kamerton_library(xdna
  SOURCES design.cpp system_state.cpp
  PUBLIC kamerton::backend
  PRIVATE kamerton::safetensors)

kamerton_optional_part(KAMERTON_XDNA "the NPU module" XRT "libxrt-dev 2.25 and uuid-dev")
if(NOT KAMERTON_XDNA_ENABLED)
  return()
endif()

kamerton_library(npu
  SOURCES encoding.cpp kernel.cpp known_answer.cpp multiplier.cpp npu.cpp tiled_weights.cpp
  PUBLIC kamerton::xdna XRT::headers)
kamerton_hot_sources(encoding.cpp)

add_library(kamerton-xdna MODULE module.cpp)
target_link_libraries(kamerton-xdna PRIVATE kamerton::npu XRT::coreutil)
# Every function that it calls must be in the real library, which LD_LIBRARY_PATH may replace.
target_link_options(kamerton-xdna PRIVATE -Wl,--no-undefined,--enable-new-dtags)
# AMD's XRT lies outside the loader's folders, so the installed module remembers where.
set_target_properties(kamerton-xdna PROPERTIES
  INSTALL_RPATH_USE_LINK_PATH ON
  LIBRARY_OUTPUT_DIRECTORY "${KAMERTON_MODULE_DIRECTORY}")
