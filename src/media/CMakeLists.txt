kamerton_library(media
  SOURCES projector.cpp
  PUBLIC kamerton::models)
