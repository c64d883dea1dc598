add_executable(whisper_driver driver.cpp)
target_compile_options(whisper_driver PRIVATE -O0)
target_link_libraries(whisper_driver PRIVATE kamerton::speech)
