# The cases are ordinary optimised code: they generate and compare millions of values.
add_library(kamerton_conformance STATIC
  adapter_cases.cpp attention_cases.cpp block_conv_cases.cpp compare.cpp conformer_cases.cpp data.cpp
  decode_cases.cpp encoder_cases.cpp expert_cases.cpp heads.cpp index_cases.cpp latent_cases.cpp
  linear_cases.cpp media_cases.cpp model_cases.cpp models.cpp ngram_cases.cpp norm_cases.cpp
  predictions.cpp recurrent_cases.cpp recurrent_trial.cpp row_cases.cpp select_cases.cpp
  sequences.cpp state_space_cases.cpp stock_trial.cpp stream_cases.cpp suite.cpp)
target_include_directories(kamerton_conformance PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(kamerton_conformance PUBLIC kamerton::backend kamerton::reference)
kamerton_use_headers(kamerton_conformance library)

kamerton_test(conformance SOURCES main.cpp LIBRARIES kamerton_conformance kamerton::registry)
kamerton_test(sensitivity SOURCES sensitivity_test.cpp LIBRARIES kamerton_conformance)
