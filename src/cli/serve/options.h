#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/flags.h"
#include "cli/load_flags.h"
#include "cli/model_source.h"
#include "cli/reply_flags.h"
#include "cli/speech/flags.h"
#include "server/http/server.h"
#include "server/router.h"
#include "service/options.h"

namespace kamerton::cli {

/// The flags of `serve`.
struct ServeOptions : ReplySettings {
  ModelSource source;
  LoadSettings load;
  std::optional<int> context;  ///< 0: the model's.
  int sequences = 8;
  std::string alias;
  bool embeddings = false;

  ServiceOptions service{.cache_folder = default_cache_folder(), .log_requests = true};
  bool warm_up = true;
  std::vector<std::string> warm_prompt_files;

  std::string speech_path;
  std::string speech_repository;
  DecodingSettings speech{.options = {.beam_size = 1, .best_of = 2}};

  server::http::Settings http;
  server::Router::Options routes;

  void add_flags(Flags& flags);
  /// whisper-server's flags, in place of llama-server's, with which they clash.
  void add_whisper_flags(Flags& flags);
};

/// The words that llama.cpp's LLAMA_ARG_* and LLAMA_API_KEY variables stand for. Each is one flag,
/// with any value after an equals sign.
std::vector<std::string> environment_arguments(const Flags& flags);

}  // namespace kamerton::cli
