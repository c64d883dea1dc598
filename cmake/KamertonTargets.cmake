# Helpers that declare the project's libraries, tests and optional parts.

option(KAMERTON_UNITY "Compile each library as one file, which halves a build from nothing" OFF)

# kamerton_join_sources(<target>)
# With KAMERTON_UNITY, compiles a target's files as one, so that templates are instantiated once.
# No two of them may then define the same name, even in an unnamed namespace. A file that has
# options of its own stays apart.
function(kamerton_join_sources target)
  if(KAMERTON_UNITY)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
    target_compile_options(${target} PRIVATE
      # These two would take every file for a header of the next.
      -Wno-shadow $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>
      # The files are included by whole paths, which would keep checkouts from sharing objects.
      "-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=")
  endif()
endfunction()

# kamerton_library(<name> SOURCES ... [PUBLIC <libraries>] [PRIVATE <libraries>] [OWN_FLAGS])
# Declares the static library kamerton::<name>. OWN_FLAGS marks one whose compiler flags rule out the
# precompiled headers.
function(kamerton_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "OWN_FLAGS" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(kamerton_${name} STATIC ${arg_SOURCES})
  add_library(kamerton::${name} ALIAS kamerton_${name})
  target_include_directories(kamerton_${name} PUBLIC "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(kamerton_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  if(NOT arg_OWN_FLAGS)
    kamerton_use_headers(kamerton_${name} library)
  endif()
  kamerton_join_sources(kamerton_${name})
endfunction()

# kamerton_hot_sources(<source>... [TARGET_DIRECTORY <target>])
# Optimises these fully in a release. They do without the precompiled headers, since g++ can crash
# on headers that were compiled at a lower level.
function(kamerton_hot_sources)
  set_source_files_properties(${ARGN} PROPERTIES
    COMPILE_OPTIONS $<$<CONFIG:Release>:-O3> SKIP_PRECOMPILE_HEADERS ON)
endfunction()

# kamerton_test_code(<target>)
# Optimising assertion macros takes far longer than running them.
function(kamerton_test_code target)
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE fmt::fmt GTest::gmock)
  kamerton_use_headers(${target} test)
endfunction()

# kamerton_test(<name> SOURCES ... LIBRARIES ...)
# Declares the GoogleTest program bin/<name>_test, as part of the target cpp_tests.
function(kamerton_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name}_test ${arg_SOURCES})
  kamerton_test_code(${name}_test)
  target_link_libraries(${name}_test PRIVATE ${arg_LIBRARIES} kamerton_test_support
                                             GTest::gmock_main)
  add_dependencies(cpp_tests ${name}_test)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "KAMERTON_SOURCE_DIR=${PROJECT_SOURCE_DIR}")
endfunction()

# kamerton_part_option(<option> <description>)
function(kamerton_part_option option description)
  set(${option} AUTO CACHE STRING "Build ${description}: AUTO, ON or OFF")
  set_property(CACHE ${option} PROPERTY STRINGS AUTO ON OFF)
endfunction()

# kamerton_settle_part(<option> <description> <obstacle>)
# Sets <option>_ENABLED. <obstacle> is empty, or says why the part cannot be built and what to do.
# That stops the configuration only if the option is ON.
function(kamerton_settle_part option description obstacle)
  set(enabled OFF)
  if(NOT ${option})
    message(STATUS "Not building ${description}: ${option} is OFF")
  elseif(obstacle STREQUAL "")
    set(enabled ON)
  elseif(${option} STREQUAL "AUTO")
    message(STATUS "Not building ${description}: ${obstacle}")
  else()
    message(FATAL_ERROR "${option} is ON, but ${description} cannot be built: ${obstacle}")
  endif()
  set(${option}_ENABLED ${enabled} PARENT_SCOPE)
endfunction()

# kamerton_optional_part(<option> <description> <CMake package> <system package>)
# Declares an AUTO, ON or OFF option and sets <option>_ENABLED. A macro, so that the package's
# targets and variables reach the caller.
macro(kamerton_optional_part option description package system_package)
  kamerton_part_option(${option} "${description}")
  if(${option})
    find_package(${package} QUIET)
  endif()
  if(${package}_FOUND)
    kamerton_settle_part(${option} "${description}" "")
  else()
    kamerton_settle_part(${option} "${description}" "install ${system_package} to turn it on")
  endif()
endmacro()

# kamerton_embed(<source> [PREFIX <prefix>] [GLOB <pattern>...] [NAMED <name> <path>...])
# Writes <source> into the build folder from <source>.in, with files' contents in it. A file that
# matches a pattern is named <prefix><file name>. The template holds @embedded_data@ outside any
# namespace, and @embedded_entries@, which becomes {"<name>", <std::string_view>} for each file.
# The assembler reads the files, so their size costs the compiler nothing.
function(kamerton_embed source)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "PREFIX" "GLOB;NAMED")
  file(GLOB paths CONFIGURE_DEPENDS ${arg_GLOB})
  foreach(path IN LISTS paths)
    cmake_path(GET path FILENAME name)
    list(APPEND arg_NAMED "${arg_PREFIX}${name}" "${path}")
  endforeach()
  set(embedded_data "")
  set(embedded_entries "")
  while(arg_NAMED)
    list(POP_FRONT arg_NAMED name path)
    list(APPEND paths "${path}")
    string(MAKE_C_IDENTIFIER "kamerton_${source}_${name}" begin)
    set(end ${begin}_end)
    string(APPEND embedded_data
      "extern \"C\" const char ${begin}[], ${end}[];\n"
      "asm(R\"asm(\n"
      "  .pushsection .rodata\n"
      "  .globl ${begin}, ${end}\n"
      "  .hidden ${begin}, ${end}\n"
      "${begin}: .incbin \"${path}\"\n"
      "${end}: .byte 0\n"
      "  .popsection\n"
      ")asm\");\n")
    string(APPEND embedded_entries "\n      {\"${name}\", std::string_view(${begin}, ${end})},")
  endwhile()
  configure_file(${source}.in ${source} @ONLY)
  # ccache stores nothing that uses .incbin, so the source stays apart from its library's others.
  set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/${source}" PROPERTIES
    OBJECT_DEPENDS "${paths}" SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
endfunction()
