kamerton_library(speech
  SOURCES languages.cpp
  PUBLIC kamerton::engine)
