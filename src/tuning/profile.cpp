#include "tuning/profile.h"

#include <fcntl.h>
#include <sys/file.h>
#include <xxhash.h>

#include <chrono>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/atomic_file.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;
using namespace std::chrono_literals;

constexpr int format_version = 1;
constexpr std::uintmax_t most_bytes = 1 << 20;
constexpr int most_depth = 4;
/// A quick race is over well before this. A process that is stopped must not hold others up.
constexpr auto longest_wait = 20s;

std::string text_of(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string digest(const Json& json) {
  const std::string text = text_of(json);
  return fmt::format("{:016x}", XXH3_64bits(text.data(), text.size()));
}

Json describe(const ProfileKey& key) {
  return {{"format", format_version}, {"device", key.device},           {"model", key.model},
          {"settings", key.settings}, {"fingerprint", key.fingerprint}, {"build", key.build}};
}

/// It covers the key that is wanted, so one comparison finds both damage and staleness.
std::string checksum(const ProfileKey& key, const Json& picks) {
  return digest(Json::array({describe(key), picks}));
}

}  // namespace

fs::path ProfileStore::path_of(const ProfileKey& key) const {
  return folder_ / (digest(Json::array({key.device, key.model, key.settings})) + ".json");
}

std::optional<Picks> ProfileStore::load(const ProfileKey& key) const {
  const fs::path path = path_of(key);
  if (std::error_code absent; folder_.empty() || fs::file_size(path, absent) > most_bytes) {
    return std::nullopt;
  }
  try {
    const auto shallow = [](int depth, auto /*event*/, auto& /*value*/) {
      return depth <= most_depth;
    };
    const Json profile = Json::parse(std::ifstream(path), shallow);
    if (profile.at("checksum") == checksum(key, profile.at("picks"))) {
      Picks picks;
      for (const auto& item : profile.at("picks").items()) {
        picks.set(item.key(), item.value().get<std::string>());
      }
      return picks;
    }
    log::debug("{} is stale or was changed", path.string());
  } catch (const Json::exception& error) {
    log::debug("{} is damaged: {}", path.string(), error.what());
  }
  return std::nullopt;
}

bool ProfileStore::save(const ProfileKey& key, const RaceResult& result) const {
  Json profile = describe(key);
  profile["picks"] = Json::object();
  for (const auto& [name, candidate] : result.picks.all()) {
    profile["picks"][name] = candidate;
  }
  profile["checksum"] = checksum(key, profile["picks"]);
  for (const auto& [choice, candidate, speed, fault] : result.heats) {
    profile["speeds"][choice][candidate] =
        fault.empty() ? Json(std::round(speed * 1000) / 1000) : Json("dropped: " + fault);
  }
  try {
    if (folder_.empty()) {
      throw FileError("neither HOME nor XDG_CACHE_HOME is set");
    }
    create_folders(folder_);
    write_atomically(path_of(key), text_of(profile, 2) + "\n");
    return true;
  } catch (const Error& error) {
    log::warning("the tuning is not stored, so the next start repeats it: {}", error.what());
    return false;
  }
}

Descriptor ProfileStore::take_turn() const {
  std::error_code unwritable;
  fs::create_directories(folder_, unwritable);
  Descriptor folder(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const auto busy = [&] {
    return flock(folder.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  };
  if (busy()) {
    log::info("waiting for another process to finish tuning");
    for (auto waited = 0ms; waited < longest_wait && busy(); waited += 50ms) {
      std::this_thread::sleep_for(50ms);
    }
  }
  return folder;
}

}  // namespace kamerton
