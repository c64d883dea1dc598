find_package(PkgConfig REQUIRED)
pkg_check_modules(AUDIO REQUIRED IMPORTED_TARGET sndfile>=1.1 soxr)

kamerton_library(audio
  SOURCES container.cpp ffmpeg_decoder.cpp input.cpp reader.cpp sndfile_decoder.cpp
  PUBLIC kamerton::base
  PRIVATE kamerton::quant PkgConfig::AUDIO)
