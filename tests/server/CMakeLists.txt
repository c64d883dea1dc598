kamerton_test(server
  SOURCES eviction_test.cpp guard_test.cpp model_pool_test.cpp
  LIBRARIES kamerton::server)
