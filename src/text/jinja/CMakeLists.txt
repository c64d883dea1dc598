kamerton_library(jinja
  SOURCES budget.cpp builtins.cpp code_points.cpp expression_parser.cpp filters.cpp interpreter.cpp json.cpp
          lexer.cpp methods.cpp objects.cpp operators.cpp parser.cpp printing.cpp
          sequence_filters.cpp template.cpp value.cpp
  PUBLIC kamerton::marked_text
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::UTF8PROC)
