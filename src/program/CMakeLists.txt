kamerton_library(program SOURCES cache_layout.cpp op_traits.cpp program.cpp PUBLIC kamerton::quant)
