#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "hub/download/revision.h"

struct evp_md_ctx_st;

namespace kamerton::hub {

/// A hash of bytes that arrive in parts.
class Digest {
 public:
  enum class Kind : std::uint8_t { sha1, sha256 };

  explicit Digest(Kind kind);

  void add(std::string_view bytes);
  /// In lower-case hexadecimal. Nothing may be added afterwards.
  std::string finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

/// The digest that gives `file.hash` once the file's contents are added.
Digest start_digest(const RepositoryFile& file);

/// Adds a file's contents to `digest`, and finishes it.
std::string hash_file(const std::filesystem::path& path, Digest digest);

}  // namespace kamerton::hub
