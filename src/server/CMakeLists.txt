find_package(Boost 1.81 REQUIRED CONFIG)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(Threads REQUIRED)

# The chat page's files become string literals, so that the program needs nothing beside it.
file(GLOB web_paths CONFIGURE_DEPENDS web/*.html web/*.css web/*.js web/*.svg)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${web_paths})
set(web_entries "")
foreach(path IN LISTS web_paths)
  cmake_path(GET path FILENAME name)
  file(READ "${path}" content HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" content "${content}")
  string(APPEND web_entries "\n      {\"/${name}\", \"${content}\"sv},")
endforeach()
configure_file(web_files.cpp.in web_files.cpp @ONLY)

kamerton_library(server
  SOURCES dialects/anthropic.cpp dialects/llama_completion.cpp dialects/llama_operators.cpp
          dialects/openai_chat.cpp dialects/openai_choices.cpp dialects/openai_completions.cpp
          dialects/openai_embeddings.cpp dialects/openai_models.cpp dialects/openai_responses.cpp
          http/connection.cpp http/guard.cpp http/message.cpp http/server.cpp
          call.cpp fields.cpp json.cpp reading.cpp relay.cpp reply.cpp router.cpp
          "${CMAKE_CURRENT_BINARY_DIR}/web_files.cpp"
  PUBLIC kamerton::service
  PRIVATE Boost::headers nlohmann_json::nlohmann_json OpenSSL::Crypto Threads::Threads)
# The server's time goes to system calls, so optimising it further only slows the build.
target_compile_options(kamerton_server PRIVATE $<$<CONFIG:Release>:-O1>)
