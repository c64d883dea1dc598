kamerton_test(service
  SOURCES cache_disk_test.cpp cache_reuse_test.cpp cache_tiers_test.cpp embedding_test.cpp
          exact_repeat_test.cpp media_test.cpp scheduling_test.cpp service_test.cpp
          speculation_test.cpp states_test.cpp
  LIBRARIES kamerton::service kamerton_fake_device)

# It replaces operator new, so it is a program of its own.
kamerton_test(allocation SOURCES allocation_test.cpp LIBRARIES kamerton::service kamerton_tiny_model)

add_executable(drafts_driver driver.cpp)
kamerton_test_code(drafts_driver)
target_link_libraries(drafts_driver PRIVATE kamerton::service)
