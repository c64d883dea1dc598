find_package(nlohmann_json REQUIRED)

add_library(text_driver_main OBJECT driver_main.cpp)
target_compile_options(text_driver_main PUBLIC -O0)
target_include_directories(text_driver_main PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(text_driver_main
  PUBLIC kamerton::gguf kamerton::tokenizer nlohmann_json::nlohmann_json)

# text_driver(<name> <libraries>)
# Declares bin/<name>_driver, through which tests/e2e compares a library with its Python oracle.
function(text_driver name)
  add_executable(${name}_driver driver.cpp)
  target_link_libraries(${name}_driver PRIVATE text_driver_main ${ARGN})
endfunction()

add_subdirectory(tokenizer)
add_subdirectory(chat)
add_subdirectory(grammar)
add_subdirectory(tools)
