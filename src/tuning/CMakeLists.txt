find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

kamerton_library(tuning SOURCES choices.cpp race.cpp PUBLIC kamerton::base)
# Apart, so that back ends need not link its libraries.
kamerton_library(profiles SOURCES contention.cpp profile.cpp
  PUBLIC kamerton::tuning
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::XXHASH)
