add_subdirectory(support)

add_subdirectory(base)
add_subdirectory(text)
