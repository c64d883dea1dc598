kamerton_library(service
  SOURCES generation.cpp model_defaults.cpp service.cpp stop_matcher.cpp
  PUBLIC kamerton::chat kamerton::engine kamerton::grammar)
