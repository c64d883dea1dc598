find_package(Boost 1.81 REQUIRED CONFIG)
find_package(CLI11 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBEDIT REQUIRED IMPORTED_TARGET libedit)

kamerton_library(cli
  SOURCES bench/command.cpp bench/meters.cpp bench/report.cpp bench/sweep.cpp bench/workload.cpp
          perplexity/base_logits.cpp perplexity/command.cpp perplexity/scores.cpp
          run/chat.cpp run/command.cpp run/options.cpp run/reply_printer.cpp run/session.cpp
          run/terminal.cpp
          serve/command.cpp serve/options.cpp reply_flags.cpp
          sampling_flags.cpp
          bench/speech.cpp bench/table.cpp serve/language_model.cpp
          serve/catalog.cpp serve/on_demand_flags.cpp serve/presets.cpp serve/speech_model.cpp
          models.cpp
          speech/flags.cpp speech/outputs.cpp speech/progress_bar.cpp speech/transcribe.cpp
          adapter_flags.cpp cache.cpp doctor.cpp speculation_flags.cpp tune.cpp
          console.cpp convert.cpp devices.cpp flags.cpp inspect.cpp load_flags.cpp model_source.cpp
          progress.cpp projector_flags.cpp pull.cpp text_input.cpp tokenize.cpp values.cpp
          environment.cpp key_overrides.cpp log_flags.cpp peer_flags.cpp
          speak.cpp voice_flags.cpp
  PUBLIC kamerton::hub kamerton::server kamerton::text_encoding
  PRIVATE Boost::headers CLI11::CLI11 PkgConfig::LIBEDIT)
# Optimising CLI11 takes far longer than any command line does to parse.
set_source_files_properties(flags.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

add_executable(kamerton main.cpp)
target_link_libraries(kamerton PRIVATE kamerton::cli)
# The program opens its modules at run time, so building it alone must bring them too.
foreach(module IN LISTS KAMERTON_MODULES)
  if(TARGET ${module})
    add_dependencies(kamerton ${module})
  endif()
endforeach()
