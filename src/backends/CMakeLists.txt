kamerton_library(backend SOURCES backend.cpp PUBLIC kamerton::program kamerton::tuning)
add_subdirectory(registry)
