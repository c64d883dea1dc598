kamerton_library(registry
  SOURCES modules.cpp npu.cpp registry.cpp
  PUBLIC kamerton::backend
  PRIVATE kamerton::cpu kamerton::reference kamerton::xdna ${CMAKE_DL_LIBS})
