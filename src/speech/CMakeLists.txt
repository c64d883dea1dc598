add_subdirectory(audio)
add_subdirectory(output)

find_package(ICU REQUIRED COMPONENTS uc)
find_package(ZLIB REQUIRED)

kamerton_library(speech
  SOURCES batcher.cpp capacity.cpp language_vote.cpp languages.cpp lexicon.cpp live_window.cpp
    log_mel.cpp matrix.cpp mel_spectrum.cpp model_file.cpp reading.cpp recording.cpp search.cpp
    silence.cpp speech_edges.cpp tasks.cpp token_rules.cpp track.cpp transcriber.cpp
    transcription.cpp
    vad/silero.cpp vad/speech_filter.cpp vad/timeline.cpp
    words/aligner.cpp words/alignment_heads.cpp words/cross_attention.cpp words/time_warping.cpp
    words/words.cpp
  PUBLIC kamerton::engine kamerton::tokenizer
  PRIVATE ICU::uc ZLIB::ZLIB)
# Their loops are written to vectorise.
kamerton_hot_sources(log_mel.cpp matrix.cpp mel_spectrum.cpp vad/silero.cpp words/cross_attention.cpp
  words/time_warping.cpp)
