add_library(kamerton_test_support STATIC files.cpp)
kamerton_test_code(kamerton_test_support)
target_include_directories(kamerton_test_support PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(kamerton_test_support PUBLIC kamerton::base GTest::gmock)

add_library(linger MODULE linger.cpp)
# It joins programs that have no sanitizer's run time.
set_target_properties(linger PROPERTIES
  COMPILE_OPTIONS "" LINK_OPTIONS "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
