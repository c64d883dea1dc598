add_subdirectory(audio)
add_subdirectory(output)

kamerton_library(speech
  SOURCES languages.cpp
  PUBLIC kamerton::engine)
