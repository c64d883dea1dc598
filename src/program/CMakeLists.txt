kamerton_library(program SOURCES program.cpp PUBLIC kamerton::quant)
