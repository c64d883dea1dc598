kamerton_library(quant
  SOURCES diagnosis.cpp quant/encode.cpp quant/weight_format.cpp tensor.cpp
  PUBLIC kamerton::base)
# The block loops are written to vectorise, and must round as the formats define.
target_compile_options(kamerton_quant PRIVATE -O3 -ffp-contract=off)

kamerton_library(gguf
  SOURCES gguf/metadata.cpp gguf/reader.cpp gguf/shard.cpp
  PUBLIC kamerton::quant)
