kamerton_library(program SOURCES cache_layout.cpp op_traits.cpp program.cpp validation.cpp
  PUBLIC kamerton::quant)
