#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "backends/gpu/launcher.h"

namespace kamerton::gpu {

/// Where one compiled program is kept between runs. The file is a hash of the binary, in hex, then
/// the binary, since a driver may crash on a damaged one. Any fault costs only a new compilation.
class CachedBinary {
 public:
  /// `key` is everything that decides the binary.
  CachedBinary(Language language, std::string_view key);

  /// Empty unless a whole one is stored.
  [[nodiscard]] std::string load() const;
  void store(std::string_view binary) const;

 private:
  std::filesystem::path path_;
};

}  // namespace kamerton::gpu
