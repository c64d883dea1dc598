kamerton_library(backend SOURCES backend.cpp PUBLIC kamerton::program kamerton::tuning)
add_subdirectory(reference)
add_subdirectory(cpu)
add_subdirectory(registry)
