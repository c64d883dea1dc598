kamerton_test(tools SOURCES tools_test.cpp
  LIBRARIES kamerton::tools kamerton::chat kamerton::gguf nlohmann_json::nlohmann_json)
