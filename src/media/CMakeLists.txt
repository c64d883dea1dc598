add_subdirectory(image)

kamerton_library(media
  SOURCES matching.cpp projector.cpp resize.cpp sound/features.cpp sound/lfm2_audio.cpp
    vision/gemma.cpp vision/idefics3.cpp vision/image_projector.cpp vision/lfm2_vl.cpp
    vision/patches.cpp vision/qwen3_vl.cpp vision/views.cpp
  PUBLIC kamerton::image kamerton::models
  PRIVATE kamerton::audio kamerton::speech)
kamerton_hot_sources(resize.cpp vision/patches.cpp)
