kamerton_test(transcripts SOURCES output_test.cpp LIBRARIES kamerton::transcripts)
if(TARGET kamerton_ffmpeg)
  kamerton_test(audio SOURCES reader_test.cpp LIBRARIES kamerton::audio)
endif()
