kamerton_test(tokenizer SOURCES tokenizer_test.cpp LIBRARIES kamerton::tokenizer kamerton::gguf)

# Tokenizes many texts in one process, for tests/e2e/test_tokenizer.py.
add_executable(tokenizer_driver driver.cpp)
target_link_libraries(tokenizer_driver PRIVATE kamerton::tokenizer kamerton::gguf)
