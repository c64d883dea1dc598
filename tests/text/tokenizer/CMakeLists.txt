kamerton_test(tokenizer SOURCES tokenizer_test.cpp LIBRARIES kamerton::tokenizer kamerton::gguf)
text_driver(tokenizer)
