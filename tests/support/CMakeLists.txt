add_library(kamerton_test_support STATIC files.cpp)
target_include_directories(kamerton_test_support PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(kamerton_test_support PUBLIC kamerton::base GTest::gmock)
