kamerton_library(hub
  SOURCES
    convert/checkpoint.cpp
    convert/convert.cpp
    convert/file_type.cpp
    convert/model_config.cpp
    convert/sentence_piece_model.cpp
    convert/tokenizer_files.cpp
    convert/tokenizer_json.cpp
    convert/transcode.cpp
    names.cpp
  PUBLIC kamerton::base
  PRIVATE kamerton::gguf kamerton::safetensors kamerton::tokenizer)
