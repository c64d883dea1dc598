add_subdirectory(conformance)
add_subdirectory(cpu)
