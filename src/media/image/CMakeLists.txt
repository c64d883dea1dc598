kamerton_library(image
  SOURCES ../image.cpp container.cpp orientation.cpp
  PUBLIC kamerton::base
  PRIVATE kamerton::ffmpeg_loader)

if(TARGET kamerton_ffmpeg)
  target_sources(kamerton_ffmpeg PRIVATE ffmpeg/colors.cpp ffmpeg/module.cpp)
  kamerton_hot_sources(ffmpeg/colors.cpp TARGET_DIRECTORY kamerton_ffmpeg)
endif()
