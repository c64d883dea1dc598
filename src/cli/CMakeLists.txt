find_package(CLI11 REQUIRED)

kamerton_library(cli
  SOURCES bench/command.cpp bench/meters.cpp bench/report.cpp bench/sweep.cpp bench/workload.cpp
          console.cpp devices.cpp flags.cpp load_flags.cpp model_source.cpp values.cpp
  PUBLIC kamerton::engine
  PRIVATE CLI11::CLI11)
# Optimising CLI11 takes far longer than any command line does to parse.
set_source_files_properties(flags.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(kamerton main.cpp)
target_link_libraries(kamerton PRIVATE kamerton::cli)
