kamerton_test(tuning SOURCES profile_test.cpp race_test.cpp LIBRARIES kamerton::profiles)
