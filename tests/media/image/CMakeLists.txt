add_executable(image_driver driver.cpp)
kamerton_test_code(image_driver)
target_link_libraries(image_driver PRIVATE kamerton::image)
