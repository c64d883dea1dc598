kamerton_library(registry
  SOURCES registry.cpp
  PUBLIC kamerton::backend
  PRIVATE kamerton::cpu kamerton::reference ${CMAKE_DL_LIBS})
