# `cmake --install` and CPack. The layout is fixed, because the program and the library find the
# back ends' modules from where they are themselves. A prefix can be moved as a whole.

include(CMakePackageConfigHelpers)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME main)
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Engine for GGUF language models and Whisper")

install(TARGETS kamerton DESTINATION bin)
foreach(module IN LISTS KAMERTON_MODULES)
  if(TARGET ${module})
    install(TARGETS ${module} DESTINATION lib/kamerton)
  endif()
endforeach()
install(FILES ../README.md DESTINATION share/doc/kamerton)
install(FILES ../LICENSE DESTINATION share/doc/kamerton RENAME copyright)
# The program holds copies of the chat page's libraries.
get_target_property(licenses kamerton_server EMBEDDED_LICENSES)
foreach(license IN LISTS licenses)
  cmake_path(GET license PARENT_PATH package)
  cmake_path(GET package FILENAME package)
  file(REAL_PATH "${license}" license)
  install(FILES "${license}" DESTINATION share/doc/kamerton/licenses RENAME ${package})
endforeach()
install(DIRECTORY ../docs ../examples DESTINATION share/doc/kamerton)

# The page is written from what the program says of itself, so the program must run here.
if(NOT CMAKE_CROSSCOMPILING)
  set(manual "${CMAKE_CURRENT_SOURCE_DIR}/manual")
  add_custom_command(OUTPUT kamerton.1
    COMMAND sh "${manual}/write" "$<TARGET_FILE:kamerton>" kamerton.1
    DEPENDS kamerton manual/write manual/ending.man VERBATIM)
  add_custom_target(manual_page ALL DEPENDS kamerton.1)
  install(FILES "${CMAKE_CURRENT_BINARY_DIR}/kamerton.1" DESTINATION share/man/man1)
endif()
install(FILES completion/kamerton.bash DESTINATION share/bash-completion/completions
  RENAME kamerton)
install(FILES completion/kamerton.fish DESTINATION share/fish/vendor_completions.d)
# Zsh looks in the first under /usr/local, and Debian's in the second under /usr.
foreach(folder site-functions vendor-completions)
  install(FILES completion/kamerton.zsh DESTINATION share/zsh/${folder} RENAME _kamerton)
endforeach()
install(FILES systemd/kamerton.service DESTINATION lib/systemd/system)

install(TARGETS kamerton_api EXPORT kamerton DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY ../include/kamerton DESTINATION include)
install(EXPORT kamerton NAMESPACE kamerton:: FILE kamerton-config.cmake
  DESTINATION lib/cmake/kamerton)
write_basic_package_version_file(kamerton-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/kamerton-config-version.cmake"
  DESTINATION lib/cmake/kamerton)
configure_file(kamerton.pc.in kamerton.pc @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/kamerton.pc" DESTINATION lib/pkgconfig)

# These would replace llama.cpp's and whisper.cpp's programs, so they come only when asked for.
foreach(name llama-bench llama-cli llama-completion llama-perplexity llama-quantize llama-server
             llama-tokenize whisper-bench whisper-cli whisper-server)
  file(CREATE_LINK kamerton "${CMAKE_CURRENT_BINARY_DIR}/${name}" SYMBOLIC)
  install(FILES "${CMAKE_CURRENT_BINARY_DIR}/${name}" DESTINATION bin
    COMPONENT names EXCLUDE_FROM_ALL)
endforeach()

set(CPACK_GENERATOR DEB)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_PACKAGE_CONTACT "The Kamerton project" CACHE STRING "The packages' maintainer")
set(CPACK_STRIP_FILES ON)
set(CPACK_COMPONENTS_ALL main names)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)

set(CPACK_DEBIAN_MAIN_PACKAGE_NAME kamerton)
set(CPACK_DEBIAN_MAIN_DESCRIPTION "The program, its back ends, and the C library with its header.")
set(CPACK_DEBIAN_MAIN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_MAIN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_DEBIAN_MAIN_PACKAGE_SUGGESTS "libvulkan1, mesa-vulkan-drivers, ocl-icd-libopencl1")

set(CPACK_DEBIAN_NAMES_PACKAGE_NAME kamerton-names)
set(CPACK_DEBIAN_NAMES_DESCRIPTION "Links that start it as llama.cpp's and whisper.cpp's programs.")
set(CPACK_DEBIAN_NAMES_PACKAGE_DEPENDS "kamerton (= ${PROJECT_VERSION})")
set(CPACK_DEBIAN_NAMES_PACKAGE_CONFLICTS "llama.cpp, llama.cpp-tools, whisper.cpp, whisper.cpp-tools")
set(CPACK_OUTPUT_CONFIG_FILE "${PROJECT_BINARY_DIR}/CPackConfig.cmake")
include(CPack)
