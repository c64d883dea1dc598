kamerton_library(marked_text SOURCES marked_text.cpp PUBLIC kamerton::base)
add_subdirectory(tokenizer)
