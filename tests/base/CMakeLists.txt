kamerton_test(base SOURCES atomic_file_test.cpp half_test.cpp storage_test.cpp utf8_test.cpp LIBRARIES kamerton::base)
