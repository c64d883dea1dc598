#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/flags.h"
#include "cli/load_flags.h"
#include "cli/model_source.h"
#include "cli/reply_flags.h"
#include "cli/serve/on_demand_flags.h"
#include "cli/speech/flags.h"
#include "cli/voice_flags.h"
#include "server/http/server.h"
#include "server/router.h"
#include "service/options.h"

namespace kamerton::cli {

/// The flags of `serve`.
struct ServeOptions : ReplySettings {
  ModelSource source;
  LoadSettings load;
  VoiceFlags voice;
  std::optional<int> context;  ///< 0: the model's.
  int sequences = 8;
  OnDemandSettings on_demand;
  bool embeddings = false;
  bool reranking = false;

  ServiceOptions service{.cache_folder = default_cache_folder(), .log_requests = true};
  bool warm_up = true;
  std::vector<std::string> warm_prompt_files;

  std::string speech_path;
  std::string speech_repository;
  DecodingSettings speech{.options = {.beam_size = 1, .best_of = 2}};
  int skipped_cues = 0;

  server::http::Settings http;
  server::Router::Options routes;
  server::RouteDefaults route_defaults;

  Flags::Names given;  ///< All the names of each flag in use.

  /// Reads llama-server's flags: the variables, over those a preset's settings in their order, and
  /// over those the command line. Returns false if it printed the help instead. Throws
  /// ArgumentError. With a preset, even an empty one, it is for one model of a running server: the
  /// whole server's flags are left out, so that their files are read only once.
  [[nodiscard]] bool parse(Arguments command_line,
                           std::optional<std::span<const Setting>> preset = std::nullopt);
  /// Reads whisper-server's flags, which clash with those.
  [[nodiscard]] bool parse_whisper(Arguments command_line);
  [[nodiscard]] bool is_given(std::string_view name) const { return given.contains(name); }
};

}  // namespace kamerton::cli
