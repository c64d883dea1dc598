add_subdirectory(audio)
add_subdirectory(output)

find_package(ZLIB REQUIRED)

kamerton_library(speech
  SOURCES batcher.cpp capacity.cpp language_vote.cpp languages.cpp lexicon.cpp log_mel.cpp
    mel_spectrum.cpp model_file.cpp reading.cpp recording.cpp search.cpp silence.cpp tasks.cpp
    token_rules.cpp transcriber.cpp transcription.cpp
  PUBLIC kamerton::engine kamerton::tokenizer
  PRIVATE ZLIB::ZLIB)
# Their loops are written to vectorise.
kamerton_hot_sources(log_mel.cpp mel_spectrum.cpp)
