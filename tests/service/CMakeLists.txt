kamerton_test(service
  SOURCES cache_test.cpp embedding_test.cpp service_test.cpp speculation_test.cpp
  LIBRARIES kamerton::service kamerton_fake_device)

# It replaces operator new, so it is a program of its own.
kamerton_test(allocation SOURCES allocation_test.cpp LIBRARIES kamerton::service kamerton_tiny_model)
