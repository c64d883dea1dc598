kamerton_test(words SOURCES words_test.cpp LIBRARIES kamerton::speech)

add_executable(whisper_driver driver.cpp)
kamerton_test_code(whisper_driver)
target_link_libraries(whisper_driver PRIVATE kamerton::speech)
