kamerton_test(server SOURCES guard_test.cpp LIBRARIES kamerton::server)
