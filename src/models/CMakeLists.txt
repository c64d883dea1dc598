kamerton_library(models
  SOURCES decoder.cpp llama.cpp model.cpp model_reader.cpp qwen.cpp rope.cpp
  PUBLIC kamerton::program kamerton::gguf)
