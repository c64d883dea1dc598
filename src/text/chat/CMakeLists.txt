kamerton_library(chat
  SOURCES attachments.cpp chat_template.cpp harmony.cpp history.cpp named_templates.cpp reasoning_splitter.cpp
          template_arguments.cpp template_values.cpp
  PUBLIC kamerton::tokenizer
  PRIVATE kamerton::gguf kamerton::jinja)
