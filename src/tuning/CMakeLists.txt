kamerton_library(tuning SOURCES choices.cpp PUBLIC kamerton::base)
