# text_driver(<name> <libraries>)
# Declares bin/<name>_driver, through which tests/e2e compares a library with its Python oracle.
function(text_driver name)
  add_executable(${name}_driver driver.cpp)
  target_compile_options(${name}_driver PRIVATE -O0)
  target_include_directories(${name}_driver PRIVATE "${PROJECT_SOURCE_DIR}/tests")
  target_link_libraries(${name}_driver PRIVATE ${ARGN} kamerton::gguf nlohmann_json::nlohmann_json)
endfunction()

find_package(nlohmann_json REQUIRED)

add_subdirectory(tokenizer)
add_subdirectory(chat)
