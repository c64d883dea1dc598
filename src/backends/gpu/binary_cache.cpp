#include "backends/gpu/binary_cache.h"

#include <xxhash.h>

#include <fstream>
#include <sstream>

#include "base/atomic_file.h"
#include "base/cache_folder.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton::gpu {
namespace {

constexpr std::size_t digest_length = 16;

std::string digest_of(std::string_view bytes) {
  return fmt::format("{:0{}x}", XXH3_64bits(bytes.data(), bytes.size()), digest_length);
}

}  // namespace

CachedBinary::CachedBinary(Language language, std::string_view key) {
  if (const std::filesystem::path caches = cache_folder(); !caches.empty()) {
    path_ = caches / (language == Language::glsl ? "vulkan" : "opencl") / (digest_of(key) + ".bin");
  }
}

std::string CachedBinary::load() const {
  std::ostringstream contents;
  contents << std::ifstream(path_, std::ios::binary).rdbuf();
  const std::string stored = std::move(contents).str();
  const std::string binary = stored.substr(std::min(stored.size(), digest_length));
  return stored.starts_with(digest_of(binary)) ? binary : "";
}

void CachedBinary::store(std::string_view binary) const {
  if (path_.empty() || binary.empty()) {
    return;
  }
  try {
    create_folders(path_.parent_path());
    write_atomically(path_, digest_of(binary).append(binary));
  } catch (const Error& error) {
    log::debug("a compiled program is not kept: {}", error.what());
  }
}

}  // namespace kamerton::gpu
