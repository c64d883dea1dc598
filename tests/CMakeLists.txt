add_subdirectory(support)

add_subdirectory(base)
add_subdirectory(formats)
add_subdirectory(hub)
add_subdirectory(text)
add_subdirectory(backends)
