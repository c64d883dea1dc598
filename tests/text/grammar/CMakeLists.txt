text_driver(grammar kamerton::grammar)
