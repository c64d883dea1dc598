find_package(spdlog REQUIRED)

kamerton_library(base
  SOURCES atomic_file.cpp cache_folder.cpp error.cpp log.cpp parallel_for.cpp printable.cpp
    storage.cpp units.cpp utf8.cpp
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE spdlog::spdlog)

# Only this one generated file is recompiled when a header that modules share with the core changes.
file(GLOB shared_headers CONFIGURE_DEPENDS
  *.h ../formats/tensor.h ../formats/quant/*.h ../program/*.h ../tuning/*.h ../backends/*.h
  ../backends/xdna/design.h ../backends/xdna/module.h ../speech/sample_source.h
  ../speech/audio/input.h ../speech/audio/module.h)
set(build_id_script "${PROJECT_SOURCE_DIR}/cmake/WriteBuildId.cmake")
add_custom_command(OUTPUT build_id.cpp
  COMMAND "${CMAKE_COMMAND}" -DOUTPUT=build_id.cpp "-DVERSION=${PROJECT_VERSION}"
          "-DCOMPILER=${CMAKE_CXX_COMPILER_ID}${CMAKE_CXX_COMPILER_VERSION}"
          "-DHEADERS=${shared_headers}" -P "${build_id_script}"
  DEPENDS ${shared_headers} "${build_id_script}"
  VERBATIM)
target_sources(kamerton_base PRIVATE build_id.cpp)
