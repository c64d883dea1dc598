kamerton_library(engine
  SOURCES engine.cpp pipeline.cpp placement.cpp pooler.cpp sampler.cpp scheduler.cpp sequences.cpp
    work.cpp placement/fit.cpp placement/remedies.cpp placement/report.cpp placement/split.cpp
  PUBLIC kamerton::models kamerton::registry)

add_subdirectory(cache)
