add_library(kamerton_tiny_model STATIC tiny_model.cpp tiny_projector.cpp)
kamerton_test_code(kamerton_tiny_model)
target_include_directories(kamerton_tiny_model PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(kamerton_tiny_model PUBLIC kamerton::models)

kamerton_test(models SOURCES model_test.cpp LIBRARIES kamerton_tiny_model)

add_executable(models_driver driver.cpp)
kamerton_test_code(models_driver)
target_link_libraries(models_driver PRIVATE kamerton::models kamerton::registry)

add_executable(tower_driver tower_driver.cpp)
kamerton_test_code(tower_driver)
target_link_libraries(tower_driver PRIVATE kamerton::media kamerton::registry)
