find_package(nlohmann_json REQUIRED)

add_library(kamerton_fuzz_targets STATIC
  adapters.cpp command_lines.cpp forms.cpp grammar_walk.cpp grammars.cpp images.cpp
  model_files.cpp model_names.cpp requests.cpp stored_files.cpp target.cpp templates.cpp
  tokenizers.cpp tool_calls.cpp vad_files.cpp)
target_link_libraries(kamerton_fuzz_targets
  PUBLIC kamerton_test_support
  PRIVATE kamerton::cli kamerton::jinja kamerton::safetensors kamerton::server
          kamerton_fake_device nlohmann_json::nlohmann_json PkgConfig::XXHASH)

kamerton_test(parsers SOURCES parsers_test.cpp LIBRARIES kamerton_fuzz_targets)

if(KAMERTON_SANITIZE MATCHES fuzzer)
  add_executable(fuzzer fuzzer.cpp)
  target_link_libraries(fuzzer PRIVATE kamerton_fuzz_targets)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  # The targets run on a fake device, so this build is spared the back ends.
  set_target_properties(kamerton_registry PROPERTIES
    SOURCES "${CMAKE_CURRENT_SOURCE_DIR}/no_devices.cpp"
    LINK_LIBRARIES kamerton::backend
    INTERFACE_LINK_LIBRARIES kamerton::backend)
else()
  kamerton_test_code(kamerton_fuzz_targets)
endif()
