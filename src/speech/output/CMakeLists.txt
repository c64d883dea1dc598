find_package(nlohmann_json REQUIRED)

kamerton_library(transcripts
  SOURCES json.cpp text.cpp
  PUBLIC kamerton::base
  PRIVATE nlohmann_json::nlohmann_json)
