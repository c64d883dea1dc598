kamerton_library(modules SOURCES modules.cpp PUBLIC kamerton::backend PRIVATE ${CMAKE_DL_LIBS})

kamerton_library(registry
  SOURCES gpu_signs.cpp npu.cpp registry.cpp
  PUBLIC kamerton::backend
  PRIVATE kamerton::cpu kamerton::modules kamerton::reference kamerton::xdna ${CMAKE_DL_LIBS})
# libc++ matches an exception's type by address, so modules must share the program's error types.
target_link_options(kamerton_modules INTERFACE
  "LINKER:--export-dynamic-symbol=_ZT*N8kamerton*ErrorE")
