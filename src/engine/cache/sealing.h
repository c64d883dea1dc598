#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include "base/token.h"
#include "engine/cache/scope.h"

struct evp_cipher_ctx_st;

/// The prompt cache's keys and cipher. The user's secret, the model and a scope give the scope's
/// key. That, the parent's key and an entry's own tokens give the entry's key. So opening an entry
/// takes the secret, the API key and every token up to the entry's end.
namespace kamerton {

using Key = std::array<unsigned char, 32>;

/// The file's secret. If it has none, it is given a random one, for this user alone. Throws
/// FileError or ResourceError.
Key read_or_create_secret(const std::filesystem::path& path);

/// SHA-256 of the parts, each after its length.
Key digest_of(std::initializer_list<std::string_view> parts);

inline std::string_view text_of(const Key& key) {
  return {reinterpret_cast<const char*>(key.data()), key.size()};
}

/// What a request may reuse: the entries of its own scope, and those that all scopes share.
struct ScopeKeys {
  Key own{};
  Key shared{};
};

ScopeKeys derive_scope_keys(const Key& secret, std::uint64_t model, const CacheScope& scope);

struct EntryKey {
  Key cipher{};
  /// Stored in the clear, so that whoever derives the same key can find the entry.
  Key fingerprint{};
};

EntryKey derive_entry_key(const Key& scope, const EntryKey& parent, int end,
                          std::span<const Token> tokens);

using Nonce = std::array<unsigned char, 12>;
using Tag = std::array<unsigned char, 16>;

Nonce random_nonce();

/// One pass of AES-256-GCM over a message, in pieces.
class Cipher {
 public:
  enum class Direction { decrypt, encrypt };

  /// The tag covers `header` too, which stays in the clear.
  Cipher(Direction direction, const Key& key, const Nonce& nonce,
         std::span<const std::byte> header);

  /// `output` is as long as `input`, which is under 2 GiB, and may be the same memory.
  void apply(std::span<const std::byte> input, std::span<std::byte> output);
  /// Ends encrypting.
  [[nodiscard]] Tag tag();
  /// Ends decrypting. Unless it returns true, the output must not be used.
  [[nodiscard]] bool matches(Tag tag);

 private:
  std::unique_ptr<evp_cipher_ctx_st, void (*)(evp_cipher_ctx_st*)> context_;
};

}  // namespace kamerton
