# Finds the libraries of FFmpeg 5.1 or later that read audio, as PkgConfig::FFMPEG.

find_package(PkgConfig REQUIRED)
pkg_check_modules(FFMPEG QUIET IMPORTED_TARGET
  libavformat>=59.27 libavcodec>=59.37 libswresample>=4.7 libavutil>=57.28)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(FFmpeg REQUIRED_VARS FFMPEG_LINK_LIBRARIES FFMPEG_FOUND)
