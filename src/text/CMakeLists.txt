find_package(nlohmann_json REQUIRED)

kamerton_library(marked_text SOURCES marked_text.cpp PUBLIC kamerton::base)
add_subdirectory(tokenizer)
add_subdirectory(jinja)
add_subdirectory(chat)
add_subdirectory(grammar)
add_subdirectory(tools)
