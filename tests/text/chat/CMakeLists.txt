kamerton_test(chat SOURCES chat_test.cpp LIBRARIES kamerton::chat kamerton::gguf)
text_driver(chat kamerton::chat kamerton::jinja)
