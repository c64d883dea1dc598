kamerton_library(audio_input SOURCES input.cpp PUBLIC kamerton::base)
kamerton_library(ffmpeg_loader SOURCES module_loader.cpp PUBLIC kamerton::modules)
kamerton_library(audio
  SOURCES read_ahead.cpp reader.cpp PUBLIC kamerton::audio_input PRIVATE kamerton::ffmpeg_loader)

kamerton_optional_part(KAMERTON_FFMPEG "the module that reads recordings and images" FFmpeg
  "libavformat-dev, libavcodec-dev and libswresample-dev")
if(KAMERTON_FFMPEG_ENABLED)
  add_library(kamerton_ffmpeg MODULE
    ffmpeg/decoder.cpp ffmpeg/demuxer.cpp ffmpeg/downmix.cpp ffmpeg/length_check.cpp
    ffmpeg/library.cpp ffmpeg/module.cpp ffmpeg/resampler.cpp)
  target_link_libraries(kamerton_ffmpeg
    PRIVATE kamerton::audio_input kamerton::quant PkgConfig::FFMPEG)
  kamerton_use_headers(kamerton_ffmpeg library)
  kamerton_join_sources(kamerton_ffmpeg)
  target_link_options(kamerton_ffmpeg PRIVATE -Wl,--no-undefined)
  set_target_properties(kamerton_ffmpeg PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${KAMERTON_MODULE_DIRECTORY}")
  # The module is opened at run time, so building its loader must bring it too.
  add_dependencies(kamerton_ffmpeg_loader kamerton_ffmpeg)
endif()
