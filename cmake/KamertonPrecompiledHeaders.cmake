# Parsing the standard library, fmt and GoogleTest takes longer than compiling most of our files, so
# each set of those headers is compiled once and shared. Every file must still include what it
# uses: clang-tidy reads the `lint` preset, which has no precompiled headers.

set(KAMERTON_LIBRARY_HEADERS
  <algorithm> <array> <atomic> <chrono> <cmath> <deque> <filesystem> <fstream> <functional> <map>
  <memory> <mutex> <numeric> <optional> <random> <ranges> <set> <span> <string> <thread>
  <unordered_map> <variant> <vector> <fmt/format.h>)

# kamerton_header_set(<name> HEADERS ... [OPTIONS ...] [LIBRARIES ...])
# Compiles headers for targets that have the same options and link the same libraries.
function(kamerton_header_set name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;OPTIONS;LIBRARIES")
  set(target kamerton_headers_${name})
  file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/empty.cpp" CONTENT "")
  add_library(${target} OBJECT EXCLUDE_FROM_ALL "${PROJECT_BINARY_DIR}/empty.cpp")
  target_precompile_headers(${target} PRIVATE ${arg_HEADERS})
  target_compile_options(${target} PRIVATE ${arg_OPTIONS})
  target_link_libraries(${target} PRIVATE fmt::fmt Threads::Threads ${arg_LIBRARIES})
endfunction()

# kamerton_use_headers(<target> <header set>)
function(kamerton_use_headers target name)
  target_precompile_headers(${target} REUSE_FROM kamerton_headers_${name})
  # The headers are compiled with -fPIC, where a program would get -fPIE.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE -fPIC)
endfunction()

# Without this, ccache could never reuse what clang built on a precompiled header.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,Clang>:SHELL:-Xclang -fno-pch-timestamp>")

find_package(fmt REQUIRED GLOBAL)
find_package(Threads REQUIRED GLOBAL)
kamerton_header_set(library HEADERS ${KAMERTON_LIBRARY_HEADERS})
