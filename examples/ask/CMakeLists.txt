cmake_minimum_required(VERSION 3.16)
project(ask LANGUAGES C)

find_package(kamerton 0.1 REQUIRED)

add_executable(ask ask.c)
target_link_libraries(ask PRIVATE kamerton::kamerton)
