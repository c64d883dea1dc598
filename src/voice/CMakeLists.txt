kamerton_library(voice
  SOURCES depthformer.cpp detokenizer.cpp inverse_stft.cpp turns.cpp vocoder.cpp wave.cpp
  PUBLIC kamerton::engine)
# Its loops are written to vectorise.
kamerton_hot_sources(inverse_stft.cpp)
