#include "cli/serve/options.h"

#include <algorithm>
#include <iterator>
#include <limits>

#include "base/environment.h"
#include "base/error.h"
#include "cli/peer_flags.h"
#include "cli/text_input.h"
#include "cli/values.h"

namespace kamerton::cli {
namespace {

using Value = const std::string&;

constexpr const char* network_section = "Network";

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

bool is_header_text(std::string_view text) {
  return std::ranges::all_of(text, [](char letter) { return letter >= ' ' && letter <= '~'; });
}

/// "/api", with no slash at its end. Empty for the root.
std::string parse_path(Value value) {
  if (!value.empty() && (!value.starts_with('/') || !is_header_text(value) ||
                         value.find_first_of(" ?#") != std::string::npos)) {
    throw ArgumentError("it must be a path that starts with a slash, such as /api");
  }
  return value.substr(0, value.find_last_not_of('/') + 1);
}

void add_cors_flags(Flags& flags, server::http::Access& access) {
  const auto add_header = [&](const char* name, std::string& target) {
    flags.add({name, "LIST"}, [&target](Value list) {
      if (!is_header_text(list)) {
        throw ArgumentError("it must be names between commas");
      }
      target = list;
    });
  };
  flags.add(
      {"--cors-origin,--cors-origins", "ORIGINS", "Sites whose pages may call it, localhost or *"},
      add_items_to(access.origins));
  add_header("--cors-methods", access.methods);
  add_header("--cors-headers", access.headers);
  flags.add_toggle("--cors-credentials", "--no-cors-credentials", "", access.credentials);
}

void add_network_flags(Flags& flags, ServeOptions& options) {
  server::http::Settings& http = options.http;
  server::http::Access& access = http.access;
  flags.section(network_section);
  flags.add({"--host", "ADDRESSES", "Where to listen, or a FILE.sock (default: 127.0.0.1)"},
            [&](Value list) {
              http.hosts.clear();
              add_items_to(http.hosts)(list);
            });
  flags.add({"--port", "N", "The port; 0 takes a free one (default: 8080)"},
            [&](Value value) { http.port = static_cast<int>(parse_integer(value, 0, 65535)); });
  flags.add_switch("--reuse-port", "", http.reuse_port);
  flags.add({"--api-prefix,--request-path", "PATH", "Put this before every route's path"},
            [&](Value path) { http.prefix = parse_path(path); });
  flags.add_text({"--ssl-cert-file", "FILE", "Serve HTTPS, with this PEM certificate chain"},
                 http.certificate_file);
  flags.add_text({"--ssl-key-file", "FILE", "And its private key"}, http.key_file);
  flags.add({"--api-key", "KEYS", "Require one of these keys, between commas; may be repeated"},
            add_items_to(access.api_keys));
  flags.add(
      {"--api-key-file", "FILE", "A file of more keys, one on each line; # starts a comment"},
      [&](Value path) { std::ranges::copy(read_keys(path), std::back_inserter(access.api_keys)); });
  flags.add({"--allow-host", "NAMES", "Further DNS names that clients reach the server by"},
            add_items_to(access.hosts));
  add_cors_flags(flags, access);
  flags.add({"-to,--timeout", "SECONDS", "How long a client may stall or idle (default: 120)"},
            [&](Value value) { http.timeout = std::chrono::seconds(parse_int(value, 1)); });
  flags.add({"--sse-ping-interval", "SECONDS", "Silence before a stream's comment (default: 5)"},
            [&](Value value) {
              constexpr float never = 1e6F;
              const std::chrono::duration<float> seconds(
                  value == "-1" ? never : parse_float(value, 0.001F, never));
              http.heartbeat = std::chrono::ceil<std::chrono::milliseconds>(seconds);
            });
  flags.add_number({"--max-connections", "N", "Open connections (default: 512)"},
                   http.max_connections, 1);
  flags.add({"--max-body", "MIB", "The largest request, other than an upload (default: 128)"},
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
  flags.add_switch("--metrics", "Serve /metrics", options.routes.metrics);
  flags.add_toggle("--slots", "--no-slots", "Serve /slots (default), or not", options.routes.slots);
  flags.add_toggle("--ui,--webui", "--no-ui,--no-webui", "Serve the chat page (default), or not",
                   options.routes.web_page);
}

void add_serving_flags(Flags& flags, ServeOptions& options) {
  ServiceOptions& service = options.service;
  flags.section("Serving");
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
  flags.add_number({"--max-queue", "N", "Requests that may wait for their turn (default: 256)"},
                   options.service.max_queued, 0);
  flags.add({"--kv-unified-per-slot", "N"}, [&](Value value) {
    const std::int64_t each = parse_integer(value, 1, 1 << 20);
    if (options.context) {
      notice("--kv-unified-per-slot has no effect: requests share the context that -c sets");
    } else {
      options.context = parse_int(std::to_string(each * options.sequences), 1);
    }
  });
  flags.add_switch("--embedding,--embeddings", "Fail unless the model is an embedding model",
                   options.embeddings);
  flags.add_switch("--rerank,--reranking", "Fail unless the model is a reranker",
                   options.reranking);
  flags.add(
      {"--pooling", "KIND", "Embed, by mean, cls or last (default: the model's)"},
      [&](Value value) {
        if (value == "rank") {
          options.reranking = true;
          return;
        }
        if (value == "none") {
          throw ArgumentError("it is not supported: a text gets one vector, by mean, cls or last");
        }
        service.pooling = static_cast<Pooling>(parse_word(value, {"mean", "cls", "last"}));
      });
  server::RouteDefaults& defaults = options.route_defaults;
  flags.add_number(
      {"--embd-normalize", "P", "Scale vectors by this norm; -1 for none (default: 2)"},
      defaults.embedding_norm, -1);
  flags.add_toggle("--prefill-assistant", "--no-prefill-assistant",
                   "Continue a last message from the assistant (default), or not",
                   defaults.prefills);
  flags.add_switch("--spm-infill", "Put an infill's suffix before its prefix",
                   defaults.suffix_first);
  flags.add_toggle("--warmup", "--no-warmup", "Warm up (default), or be ready sooner",
                   options.warm_up);

  flags.section("Prompt cache");
  flags.add_toggle("--cache-prompt", "--no-cache-prompt",
                   "Use it (default), or only for requests that ask", options.reply.use_cache);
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
  options.speech.add_vad_flags(flags);
}

/// llama.cpp's presets. Those for infill are what llama.vim and llama.vscode expect.
void add_model_shorthands(Flags& flags) {
  const auto coder = [](std::string_view size) {
    return fmt::format("ggml-org/Qwen2.5-Coder-{}-Q8_0-GGUF:Q8_0", size);
  };
  const auto add = [&](const char* name, const std::string& model, bool drafts = false) {
    std::vector<Setting> settings{{"hf-repo", model}, {"port", "8012"}};
    if (drafts) {
      settings.push_back({"hf-repo-draft", coder("0.5B")});
    }
    flags.add_shorthand(name, std::move(settings));
  };
  add("--fim-qwen-1.5b-default", coder("1.5B"));
  add("--fim-qwen-3b-default", coder("3B"));
  add("--fim-qwen-7b-default", coder("7B"));
  add("--fim-qwen-7b-spec", coder("7B"), true);
  add("--fim-qwen-14b-spec", coder("14B"), true);
  add("--fim-qwen-30b-default", "ggml-org/Qwen3-Coder-30B-A3B-Instruct-Q8_0-GGUF:Q8_0");
  for (const char* size : {"4b", "12b"}) {
    flags.add_shorthand(
        fmt::format("--vision-gemma-{}-default", size),
        {{"hf-repo", fmt::format("ggml-org/gemma-3-{}-it-qat-GGUF", size)}, {"port", "8014"}});
  }
  flags.add_shorthand(
      "--embd-gemma-default",
      {{"hf-repo", "ggml-org/embeddinggemma-300M-qat-q4_0-GGUF"}, {"port", "8011"}});
}

void narrow_to_one_model(Flags& flags, std::span<const Setting> preset) {
  for (const char* section : {Flags::log_section, network_section, OnDemandSettings::section}) {
    flags.pass_over(section);
  }
  for (const Setting& setting : preset) {
    if (const std::optional<std::string> flag = flags.passed_over(setting)) {
      // A server that seems to ask for a key and does not must not start.
      if (flag->starts_with("--api-key") || flag->starts_with("--ssl-")) {
        throw ArgumentError("{} is for the whole server; give it on the command line", *flag);
      }
      notice(fmt::format("{} has no effect in a preset; give it on the command line", setting.key));
    }
  }
  flags.add_settings(preset);
}

}  // namespace

bool ServeOptions::parse(Arguments command_line, std::optional<std::span<const Setting>> preset) {
  Flags flags("serve",
              "Serves the OpenAI, Anthropic and llama.cpp APIs. Flags have llama-server's names.");
  bool escapes = true;
  source.add_flags(flags);
  flags.group({"-m", "-hf"});
  add_model_shorthands(flags);
  add_network_flags(flags, *this);
  on_demand.add_flags(flags);
  add_serving_flags(flags, *this);
  add_speech_flags(flags, *this);
  add_reply_flags(flags);
  voice.add_flags(flags);
  add_load_flags(flags, load);
  load.adapters.add_server_flags(flags);
  flags.add_toggle("-e,--escape", "--no-escape", "", escapes);
  add_peer_flags(flags, Peer::llama_server);
  flags.add_environment();
  if (preset) {
    narrow_to_one_model(flags, *preset);
  }
  if (!flags.parse(command_line, &given)) {
    return false;
  }
  for (const MetadataEntry& entry : load.keys.entries()) {
    service.model_variant += entry.key;
    service.model_variant.append(reinterpret_cast<const char*>(entry.bytes.data()),
                                 entry.bytes.size());
  }
  route_defaults.legacy_reasoning = legacy_reasoning;
  if (escapes) {
    std::ranges::transform(reply.stops, reply.stops.begin(), expand_escapes);
  }
  return true;
}

bool ServeOptions::parse_whisper(Arguments command_line) {
  Flags flags("whisper-server", "Serves a Whisper model, with whisper-server's flags.");
  speech.options.language = "en";
  routes.root_is_health = true;
  source.add_flags(flags);
  add_network_flags(flags, *this);
  flags.add({"--inference-path", "PATH", "Another path for /inference"}, [this](Value value) {
    const std::string path = parse_path(value);
    routes.inference_path = path.empty() ? "/" : path;
  });
  flags.add_number({"-on,--offset-n", "N", "Number SubRip's cues from N + 1"}, skipped_cues, 0);
  speech.add_flags(flags);
  add_speech_load_flags(flags, load);
  add_peer_flags(flags, Peer::whisper_server);
  return flags.parse(command_line, &given);
}

}  // namespace kamerton::cli
