#include "hub/download/settings.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <initializer_list>

#include "base/storage.h"
#include "formats/diagnosis.h"
#include "hub/names.h"

namespace kamerton::hub {
namespace {

namespace fs = std::filesystem;

/// The first of the variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): Kamerton never changes its environment.
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') {
      return value;
    }
  }
  return {};
}

/// `remedy` names the variables that would do.
fs::path home(std::string_view remedy) {
  fs::path folder = variable({"HOME"});
  if (folder.empty()) {
    throw ArgumentError("there is no place for downloads; set {}", remedy);
  }
  return folder;
}

/// Empty if none of the variables is set.
fs::path path_variable(std::initializer_list<const char*> names) {
  const std::string value = variable(names);
  return value.starts_with("~/") ? home("HOME") / value.substr(2) : fs::path(value);
}

fs::path either(const fs::path& stated, const fs::path& fallback) {
  return stated.empty() ? fallback : stated;
}

bool is_on(const char* name) {
  const std::string value = upper_case(variable({name}));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE" || value == "ENABLED";
}

/// `file` may be empty.
std::string read_token(const std::string& given, const fs::path& file) {
  if (given.empty() && is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
    return {};
  }
  std::string token = given.empty() ? variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) : given;
  if (token.empty() && !is_absent(file)) {
    token = as_text(Storage::map(file)->bytes());
  }
  token = std::string(trim(token));
  if (!std::ranges::all_of(token, [](char letter) { return letter > ' ' && letter <= '~'; })) {
    throw ArgumentError(
        "the Hugging Face token has a space or a control character in it; check -hft, HF_TOKEN "
        "and the file that `hf auth login` wrote");
  }
  return token;
}

}  // namespace

Settings Settings::from_environment(const std::string& token) {
  const bool other_hub = !variable({"MODEL_ENDPOINT"}).empty();
  const char* endpoint_name = other_hub ? "MODEL_ENDPOINT" : "HF_ENDPOINT";
  Settings settings{.endpoint = variable({endpoint_name})};
  if (settings.endpoint.empty()) {
    settings.endpoint = "https://huggingface.co";
  }
  if (!settings.endpoint.starts_with("https://") && !settings.endpoint.starts_with("http://")) {
    throw ArgumentError("{} is {}; it must start with https:// or http://", endpoint_name,
                        quote(settings.endpoint));
  }
  settings.endpoint.erase(settings.endpoint.find_last_not_of('/') + 1);

  fs::path caches = path_variable({"XDG_CACHE_HOME"});
  if (caches.empty()) {
    caches = home("HOME or XDG_CACHE_HOME") / ".cache";
  }
  const fs::path hub_home = either(path_variable({"HF_HOME"}), caches / "huggingface");
  settings.hub_cache = either(
      path_variable({"LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}), hub_home / "hub");
  settings.converted_cache = caches / "kamerton" / "models";
  // The token that Hugging Face's tools stored was never meant for a hub that they do not use.
  settings.token = read_token(
      token, other_hub ? fs::path() : either(path_variable({"HF_TOKEN_PATH"}), hub_home / "token"));
  settings.certificates = variable({"CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"});

  if (const std::string seconds = variable({"HF_HUB_DOWNLOAD_TIMEOUT"}); !seconds.empty()) {
    const char* end = seconds.data() + seconds.size();
    const auto result = std::from_chars(seconds.data(), end, settings.stall_seconds);
    if (result.ec != std::errc() || result.ptr != end || settings.stall_seconds < 1) {
      throw ArgumentError("HF_HUB_DOWNLOAD_TIMEOUT is {}; give a whole number of seconds",
                          quote(seconds));
    }
  }
  settings.offline = std::ranges::any_of(
      std::array{"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "LLAMA_ARG_OFFLINE", "LLAMA_OFFLINE"},
      is_on);
  return settings;
}

}  // namespace kamerton::hub
