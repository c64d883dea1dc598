add_library(kamerton_api SHARED model.cpp speech.cpp text.cpp)
add_library(kamerton::kamerton ALIAS kamerton_api)
target_include_directories(kamerton_api PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(kamerton_api PRIVATE kamerton::service)
# Only the C functions are exported, so the C++ inside cannot clash with a program's own.
target_link_options(kamerton_api PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(kamerton_api PROPERTIES
  OUTPUT_NAME kamerton
  EXPORT_NAME kamerton
  VERSION ${PROJECT_VERSION}
  # Until 1.0, a minor version may change the structs.
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
  LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
