kamerton_library(tools
  SOURCES tool_call_parser.cpp tool_grammar.cpp tool_set.cpp values.cpp
  PUBLIC kamerton::grammar
  PRIVATE nlohmann_json::nlohmann_json)
