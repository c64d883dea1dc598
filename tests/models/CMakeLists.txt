add_library(kamerton_tiny_model STATIC tiny_model.cpp)
target_compile_options(kamerton_tiny_model PRIVATE -O0)
target_include_directories(kamerton_tiny_model PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(kamerton_tiny_model PUBLIC kamerton::models)

kamerton_test(models SOURCES model_test.cpp LIBRARIES kamerton_tiny_model)

add_executable(models_driver driver.cpp)
target_compile_options(models_driver PRIVATE -O0)
target_link_libraries(models_driver PRIVATE kamerton::models kamerton::registry)
