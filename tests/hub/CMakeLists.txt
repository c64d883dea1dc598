add_executable(hub_driver driver.cpp)
target_compile_options(hub_driver PRIVATE -O0)
target_link_libraries(hub_driver PRIVATE kamerton::gguf kamerton::hub)
