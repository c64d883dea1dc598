#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "base/descriptor.h"
#include "tuning/race.h"

namespace kamerton {

/// What a race's result holds for.
struct ProfileKey {
  // These name the file.
  std::string device;
  std::string model;
  std::string settings;
  // A change in these makes it stale.
  std::string fingerprint;
  std::string build;
};

/// A folder with a JSON file for each key. Nothing here throws: a profile only saves a race.
class ProfileStore {
 public:
  /// With an empty path it stores nothing.
  explicit ProfileStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  [[nodiscard]] std::filesystem::path path_of(const ProfileKey& key) const;
  /// Nothing if the profile is absent, stale or damaged.
  [[nodiscard]] std::optional<Picks> load(const ProfileKey& key) const;
  /// Logs a warning and returns false if it cannot.
  bool save(const ProfileKey& key,
            const RaceResult& result) const;  // NOLINT(modernize-use-nodiscard)

  /// Waits for any other process's race, which would spoil the timing of both, and keeps others
  /// waiting while the result lives.
  [[nodiscard]] Descriptor take_turn() const;

 private:
  std::filesystem::path folder_;
};

}  // namespace kamerton
