find_package(fmt REQUIRED GLOBAL)
find_package(spdlog REQUIRED)
find_package(Threads REQUIRED GLOBAL)

kamerton_library(base
  SOURCES error.cpp log.cpp storage.cpp units.cpp
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE spdlog::spdlog)
