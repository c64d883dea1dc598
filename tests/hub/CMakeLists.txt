add_executable(hub_driver driver.cpp)
kamerton_test_code(hub_driver)
target_link_libraries(hub_driver PRIVATE kamerton::gguf kamerton::hub)
