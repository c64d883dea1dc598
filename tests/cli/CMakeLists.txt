kamerton_test(cli SOURCES input_test.cpp LIBRARIES kamerton::cli)
