kamerton_library(tools
  SOURCES deepseek_prompt.cpp harmony_grammar.cpp plain_tools.cpp tool_call_parser.cpp
          tool_grammar.cpp tool_set.cpp values.cpp
  PUBLIC kamerton::chat kamerton::grammar
  PRIVATE nlohmann_json::nlohmann_json)
