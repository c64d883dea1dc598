kamerton_library(grammar
  SOURCES automaton.cpp conjunction.cpp dfa.cpp gbnf.cpp json_number.cpp json_text.cpp keywords.cpp
          loose_schema.cpp matcher.cpp pattern.cpp pattern_reader.cpp recognizer.cpp regex.cpp
          schema_compiler.cpp text_rules.cpp token_trie.cpp unenforced.cpp
  PUBLIC kamerton::tokenizer nlohmann_json::nlohmann_json)
