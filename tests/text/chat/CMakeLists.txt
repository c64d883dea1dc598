text_driver(chat kamerton::chat kamerton::jinja)
