kamerton_library(engine
  SOURCES engine.cpp pipeline.cpp placement.cpp sampler.cpp scheduler.cpp sequences.cpp work.cpp
  PUBLIC kamerton::models kamerton::registry)
