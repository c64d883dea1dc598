#include "cli/serve/options.h"

#include <algorithm>
#include <iterator>
#include <limits>

#include "base/environment.h"
#include "base/error.h"
#include "cli/text_input.h"
#include "cli/values.h"

namespace kamerton::cli {
namespace {

using Value = const std::string&;

std::vector<std::string> split_trimmed(std::string_view text, std::string_view separators) {
  std::vector<std::string> items = split(text, separators);
  for (std::string& item : items) {
    // HTTP drops the space around a header's value, so a key that kept it would never match.
    item.erase(0, item.find_first_not_of(" \t"));
    item.erase(item.find_last_not_of(" \t") + 1);
  }
  std::erase(items, "");
  return items;
}

/// A handler that adds the items between commas to `list`.
Flags::Handler add_items_to(std::vector<std::string>& list) {
  return [&list](Value text) {
    const std::vector<std::string> items = split_trimmed(text, ",");
    if (items.empty()) {
      throw ArgumentError("it must not be empty");
    }
    list.insert(list.end(), items.begin(), items.end());
  };
}

/// A file with no key is refused, since the server would then ask for none.
std::vector<std::string> read_keys(Value path) {
  std::vector<std::string> keys = split_trimmed(read_text(path), "\n");
  std::erase_if(keys, [](const std::string& line) { return line.starts_with('#'); });
  if (keys.empty()) {
    throw ArgumentError("it holds no key; put one on each line, without a # in front");
  }
  return keys;
}

/// -1 means no limit.
std::uint64_t parse_mebibytes(Value value) {
  const int count = parse_int(value, -1);
  return static_cast<std::uint64_t>(count < 0 ? std::numeric_limits<int>::max() : count) << 20U;
}

void add_network_flags(Flags& flags, ServeOptions& options) {
  server::http::Settings& http = options.http;
  server::http::Access& access = http.access;
  flags.section("Network");
  flags.add_text({"--host", "ADDRESS", "The address to listen on (default: 127.0.0.1)"}, http.host);
  flags.add({"--port", "N", "The port; 0 takes a free one (default: 8080)"},
            [&](Value value) { http.port = static_cast<int>(parse_integer(value, 0, 65535)); });
  flags.add({"--api-key", "KEYS", "Require one of these keys, between commas; may be repeated"},
            add_items_to(access.api_keys));
  flags.add(
      {"--api-key-file", "FILE", "A file of more keys, one on each line; # starts a comment"},
      [&](Value path) { std::ranges::copy(read_keys(path), std::back_inserter(access.api_keys)); });
  flags.add({"--allow-host", "NAMES", "Further DNS names that clients reach the server by"},
            add_items_to(access.hosts));
  flags.add({"--cors-origin,--cors-origins", "ORIGINS", "Sites whose pages may call it, or *"},
            add_items_to(access.origins));
  flags.add({"-to,--timeout", "SECONDS", "How long a client may stall or idle (default: 120)"},
            [&](Value value) { http.timeout = std::chrono::seconds(parse_int(value, 1)); });
  flags.add({"--sse-ping-interval", "SECONDS", "Silence before a stream's comment (default: 5)"},
            [&](Value value) {
              const std::chrono::duration<float> seconds(parse_float(value, 0.001F, 1e6F));
              http.heartbeat = std::chrono::ceil<std::chrono::milliseconds>(seconds);
            });
  flags.add_number({"--max-connections", "N", "Open connections (default: 512)"},
                   http.max_connections, 1);
  flags.add({"--max-body", "MIB", "The largest request, other than an upload (default: 32)"},
            [&](Value value) { http.max_body_bytes = parse_integer(value, 1, 4096) << 20U; });
  flags.add({"--max-upload", "MIB", "The largest upload of a recording (default: 4096)"},
            [&](Value value) {
              http.max_upload_bytes = static_cast<std::uint64_t>(parse_int(value, 1)) << 20U;
            });
  if (const std::string_view folder = environment_variable("TMPDIR"); !folder.empty()) {
    http.upload_folder = folder;
  }
  flags.add({"--tmp-dir", "PATH", "Where uploads wait (default: TMPDIR, or /var/tmp)"},
            [&](Value path) {
              if (std::error_code ignored; !std::filesystem::is_directory(path, ignored)) {
                throw ArgumentError("it must be a folder that exists");
              }
              http.upload_folder = path;
            });
  flags.add_number({"--max-queue", "N", "Requests that may wait for their turn (default: 256)"},
                   options.service.max_queued, 0);
  flags.add_switch("--metrics", "Serve /metrics", options.routes.metrics);
  flags.add_switch("--no-webui,--no-ui", "Do not serve the chat page", options.routes.web_page,
                   false);
}

void add_serving_flags(Flags& flags, ServeOptions& options) {
  ServiceOptions& service = options.service;
  flags.section("Serving");
  flags.add_text({"-a,--alias", "NAME", "The model's name (default: its file's)"}, options.alias);
  flags.add(
      {"-c,--ctx-size", "N", "Context that requests share; 0 is the model's (default: 32768)"},
      [&](Value value) { options.context = parse_int(value, 0); });
  flags.add({"-np,--parallel", "N", "Requests, and recordings, that run at once (default: 8)"},
            [&](Value value) {
              constexpr int most = 1024;
              if (value != "-1") {
                options.sequences = static_cast<int>(parse_integer(value, 1, most));
              }
            });
  flags.add_switch("--embedding,--embeddings", "Fail unless the model is an embedding model",
                   options.embeddings);
  flags.add({"--pooling", "KIND", "Embed, by mean, cls or last (default: the model's)"},
            [&](Value value) {
              service.pooling = static_cast<Pooling>(parse_word(value, {"mean", "cls", "last"}));
            });
  flags.add_switch("--no-warmup", "Be ready sooner, and answer the first request later",
                   options.warm_up, false);

  flags.section("Prompt cache");
  flags.add({"-cram,--cache-ram", "MIB", "Its size in RAM; -1 is no limit (default: 2048)"},
            [&](Value value) { service.cache.ram_bytes = parse_mebibytes(value); });
  flags.add({"--cache-disk", "MIB", "Its size on disk, for all models (default: 8192)"},
            [&](Value value) { service.cache.disk_bytes = parse_mebibytes(value); });
  flags.add({"--no-disk-cache", "", "Keep no prompts on disk"},
            [&](Value) { service.cache_folder.clear(); });
  flags.add({"--warm-prompt", "FILE", "Cache this system prompt or chat request; may be repeated"},
            [&](Value path) { options.warm_prompt_files.push_back(path); });
}

void add_speech_flags(Flags& flags, ServeOptions& options) {
  flags.section("Speech (-m and -hf may name a Whisper model too)");
  flags.add_text({"--speech-model", "FILE", "A Whisper model, beside the language model"},
                 options.speech_path);
  flags.add_text({"--speech-hf", "OWNER/NAME[:TYPE]", "The same, from Hugging Face"},
                 options.speech_repository);
  flags.add({"--speech-language", "CODE", "The spoken language (default: auto)"},
            [&](Value language) { options.speech.set_language(language); });
  flags.add({"--speech-beam-size", "N", "Beams; 1 is greedy (default: 1)"}, [&](Value value) {
    options.speech.options.beam_size = static_cast<int>(parse_integer(value, 1, max_decoders));
  });
}

void add_other_whisper_flags(Flags& flags, ServeOptions& options) {
  flags.add({"--inference-path", "PATH", "Another path for /inference"}, [&](Value path) {
    if (!path.starts_with('/')) {
      throw ArgumentError("it must start with a slash");
    }
    options.routes.inference_path = path;
  });
  flags.add_inert("--convert", "", "every format is read without it");
  flags.add_inert("-nc,--no-context", "", "a request never sees the text of another");
  flags.add_inert("-nlp,--no-language-probabilities", "", "only the likeliest language is given");
  flags.add_inert("-pr,--print-realtime,-pp,--print-progress", "", "the log holds no transcripts");
  flags.add_refused("--public,--request-path", "put a reverse proxy in front");
  flags.add_refused("-on,--offset-n", "send the field offset_n");
}

void add_other_server_flags(Flags& flags) {
  flags.add_inert("-cb,--cont-batching", "", "batching is always continuous");
  flags.add_inert("-kvu,--kv-unified", "", "requests always share the context");
  flags.add_inert("--cache-prompt", "", "prompts are always cached");
  flags.add_inert("--cache-reuse", "N", "the cache reuses prefixes, and never shifts the rest");
  flags.add_inert("--threads-http", "N", "one thread serves every connection");
  flags.add_inert("--no-slots", "", "there is no /slots route");
  flags.add_inert("--no-mmproj", "", "models take text only");
  flags.add_refused("--ssl-key-file,--ssl-cert-file", "put a reverse proxy in front for TLS");
  flags.add_refused("--api-prefix,--path", "put a reverse proxy in front");
  flags.add_refused("--slot-save-path", "the prompt cache is saved to disk by itself");
  flags.add_refused("--models-dir,--models-preset", "a server has one model; name it with -m");
  flags.add_refused("--rerank,--reranking", "there is no reranking");
}

}  // namespace

void ServeOptions::add_flags(Flags& flags) {
  source.add_flags(flags);
  add_network_flags(flags, *this);
  add_serving_flags(flags, *this);
  add_speech_flags(flags, *this);
  add_reply_flags(flags);
  add_load_flags(flags, load);
  add_other_server_flags(flags);
}

void ServeOptions::add_whisper_flags(Flags& flags) {
  source.add_flags(flags);
  add_network_flags(flags, *this);
  add_other_whisper_flags(flags, *this);
  speech.add_flags(flags);
  add_speech_load_flags(flags, load);
}

}  // namespace kamerton::cli
