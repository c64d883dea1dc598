find_package(Boost 1.81 REQUIRED CONFIG)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(Threads REQUIRED)

# The chat page's files go into the program, so that it needs nothing beside it.
kamerton_optional_part(KAMERTON_PAGE_LIBRARIES "the chat page's Markdown, code and formulas"
  PageLibraries "libjs-marked, libjs-highlight.js and libjs-katex")
kamerton_embed(web_content.cpp PREFIX / GLOB web/*.html web/*.css web/*.js web/*.svg
  NAMED ${PageLibraries_FILES})

kamerton_library(server
  SOURCES dialects/anthropic.cpp dialects/llama_completion.cpp dialects/llama_operators.cpp
          dialects/openai_chat.cpp dialects/openai_choices.cpp dialects/openai_completions.cpp
          dialects/openai_embeddings.cpp dialects/openai_models.cpp dialects/openai_responses.cpp
          dialects/llama_metrics.cpp dialects/openai_audio.cpp dialects/transcription.cpp
          dialects/lora_adapters.cpp dialects/whisper_inference.cpp dialects/llama_slots.cpp sampling_fields.cpp
          dialects/llama_models.cpp dialects/ollama_call.cpp dialects/ollama_embeddings.cpp
          dialects/ollama_generation.cpp dialects/ollama_models.cpp dialects/rerank.cpp
          dialects/openai_speech.cpp speech_fields.cpp
          http/connection.cpp http/guard.cpp http/inflow.cpp http/message.cpp http/port.cpp
          http/server.cpp http/spool.cpp http/stream.cpp
          call.cpp chat_reading.cpp fields.cpp form.cpp json.cpp reading.cpp relay.cpp reply.cpp
          eviction.cpp model_pool.cpp router.cpp
          base64.cpp chat_content.cpp chat_tools.cpp long_strings.cpp
          web_files.cpp "${CMAKE_CURRENT_BINARY_DIR}/web_content.cpp"
  PUBLIC kamerton::hub kamerton::service
  PRIVATE Boost::headers nlohmann_json::nlohmann_json OpenSSL::SSL Threads::Threads)
set_target_properties(kamerton_server PROPERTIES EMBEDDED_LICENSES "${PageLibraries_LICENSES}")
# The server's time goes to system calls, so optimising it further only slows the build.
target_compile_options(kamerton_server PRIVATE $<$<CONFIG:Release>:-O1>)
kamerton_hot_sources(long_strings.cpp)
