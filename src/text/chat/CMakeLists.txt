kamerton_library(chat
  SOURCES chat_template.cpp reasoning_splitter.cpp
  PUBLIC kamerton::tokenizer
  PRIVATE kamerton::gguf kamerton::jinja)
