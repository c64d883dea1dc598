add_library(kamerton_fake_device STATIC fake_device.cpp)
kamerton_test_code(kamerton_fake_device)
target_link_libraries(kamerton_fake_device PUBLIC kamerton::engine kamerton_tiny_model GTest::gmock)

kamerton_test(engine
  SOURCES engine_test.cpp pipeline_test.cpp placement_test.cpp sampler_test.cpp
          time_share_test.cpp tuner_test.cpp
  LIBRARIES kamerton_conformance kamerton_fake_device)
