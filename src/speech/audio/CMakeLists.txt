find_package(PkgConfig REQUIRED)
pkg_check_modules(AUDIO REQUIRED IMPORTED_TARGET sndfile>=1.1 soxr)

kamerton_library(audio
  SOURCES container.cpp ffmpeg_decoder.cpp input.cpp reader.cpp sndfile_decoder.cpp
  PUBLIC kamerton::base
  PRIVATE kamerton::quant PkgConfig::AUDIO)
# Termux keeps posix_spawn in a library of its own.
find_library(ANDROID_SPAWN android-spawn)
if(ANDROID_SPAWN)
  target_link_libraries(kamerton_audio PRIVATE "${ANDROID_SPAWN}")
endif()
