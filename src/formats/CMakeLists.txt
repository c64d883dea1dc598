find_package(ICU REQUIRED COMPONENTS uc)
find_package(nlohmann_json REQUIRED)

kamerton_library(quant OWN_FLAGS
  SOURCES diagnosis.cpp quant/encode.cpp quant/search.cpp quant/weight_format.cpp tensor.cpp
  PUBLIC kamerton::base)
# The block loops are written to vectorise, and must round as the formats define.
target_compile_options(kamerton_quant PRIVATE -O3 -ffp-contract=off -fno-trapping-math)

kamerton_library(gguf
  SOURCES bin_reader.cpp gguf/metadata.cpp gguf/ollama.cpp gguf/ollama_tower.cpp
          gguf/reader.cpp gguf/shard.cpp gguf/writer.cpp silero_bin.cpp whisper_bin.cpp
  PUBLIC kamerton::quant)

kamerton_library(text_encoding SOURCES text_encoding.cpp PUBLIC kamerton::base PRIVATE ICU::uc)

kamerton_library(safetensors
  SOURCES json_view.cpp safetensors.cpp
  PUBLIC kamerton::quant kamerton::text_encoding
  PRIVATE nlohmann_json::nlohmann_json)
