kamerton_test(base SOURCES half_test.cpp storage_test.cpp utf8_test.cpp LIBRARIES kamerton::base)
