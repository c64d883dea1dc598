# It needs models, so tests/e2e/test_c_api.py runs it.
add_executable(api_driver driver.cpp)
kamerton_test_code(api_driver)
target_link_libraries(api_driver PRIVATE kamerton::kamerton GTest::gmock_main Threads::Threads)
