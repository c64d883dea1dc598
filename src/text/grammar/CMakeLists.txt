kamerton_library(grammar
  SOURCES automaton.cpp conjunction.cpp gbnf.cpp json_number.cpp json_schema.cpp json_text.cpp
          matcher.cpp pattern.cpp pattern_reader.cpp recognizer.cpp regex.cpp token_trie.cpp
  PUBLIC kamerton::tokenizer
  PRIVATE nlohmann_json::nlohmann_json)
