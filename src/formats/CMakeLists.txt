kamerton_library(quant
  SOURCES quant/weight_format.cpp tensor.cpp
  PUBLIC kamerton::base)
# The block loops are written to vectorise, and must round as the formats define.
target_compile_options(kamerton_quant PRIVATE -O3 -ffp-contract=off)
