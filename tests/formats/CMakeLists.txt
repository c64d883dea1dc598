kamerton_test(formats
  SOURCES damaged_files_test.cpp metadata_test.cpp
  LIBRARIES kamerton::gguf kamerton::safetensors)
kamerton_test(stored_design SOURCES stored_design_test.cpp LIBRARIES kamerton::xdna)
