cmake_minimum_required(VERSION 3.25)
project(kamerton VERSION 0.1.0 LANGUAGES CXX)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(KamertonSettings)
include(KamertonTargets)

# A folder may include only the folders above it.
add_subdirectory(src/base)
add_subdirectory(src/formats)
add_subdirectory(src/text)
add_subdirectory(src/program)
add_subdirectory(src/models)
add_subdirectory(src/tuning)
add_subdirectory(src/backends)
add_subdirectory(src/engine)
add_subdirectory(src/hub)
add_subdirectory(src/cli)

kamerton_optional_part(KAMERTON_TESTS "the tests" GTest libgtest-dev)
if(KAMERTON_TESTS_ENABLED)
  enable_testing()
  add_subdirectory(tests)
endif()
