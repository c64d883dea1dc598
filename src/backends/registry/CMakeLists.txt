kamerton_library(registry
  SOURCES registry.cpp
  PUBLIC kamerton::backend
  PRIVATE ${CMAKE_DL_LIBS})
