find_package(PkgConfig REQUIRED)
pkg_check_modules(SNDFILE REQUIRED IMPORTED_TARGET sndfile)

kamerton_test(audio SOURCES output_test.cpp reader_test.cpp
  LIBRARIES kamerton::audio kamerton::transcripts PkgConfig::SNDFILE)
