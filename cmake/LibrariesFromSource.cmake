# For a toolchain that cannot link the system's C++ libraries: another architecture, or another
# standard library. Pass it as CMAKE_PROJECT_kamerton_INCLUDE. It takes fmt and spdlog from their
# headers, and GoogleTest from the sources that Debian installs.

add_library(fmt::fmt INTERFACE IMPORTED GLOBAL)
target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)

add_library(spdlog::spdlog INTERFACE IMPORTED GLOBAL)
target_compile_definitions(spdlog::spdlog INTERFACE SPDLOG_FMT_EXTERNAL)

set(googletest /usr/src/googletest)
add_library(googletest STATIC EXCLUDE_FROM_ALL
  ${googletest}/googletest/src/gtest-all.cc ${googletest}/googlemock/src/gmock-all.cc
  ${googletest}/googlemock/src/gmock_main.cc)
target_include_directories(googletest PRIVATE ${googletest}/googletest ${googletest}/googlemock)
target_compile_features(googletest PUBLIC cxx_std_20)
target_compile_options(googletest PRIVATE -O0)
foreach(name gtest gtest_main gmock gmock_main)
  add_library(GTest::${name} ALIAS googletest)
endforeach()

# An empty file here satisfies find_package.
foreach(package fmt spdlog gtest)
  file(TOUCH "${CMAKE_FIND_PACKAGE_REDIRECTS_DIR}/${package}-config.cmake")
endforeach()
