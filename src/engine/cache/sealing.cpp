#include "engine/cache/sealing.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <string>

#include "base/atomic_file.h"
#include "base/error.h"

namespace kamerton {
namespace {

void check(bool succeeded) {
  if (!succeeded) {
    const char* reason = ERR_reason_error_string(ERR_get_error());
    throw ResourceError("OpenSSL failed: {}", reason != nullptr ? reason : "out of memory");
  }
}

const unsigned char* data_of(std::span<const std::byte> bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

template <typename Bytes>
Bytes random_bytes() {
  Bytes bytes{};
  check(RAND_bytes(bytes.data(), static_cast<int>(bytes.size())) == 1);
  return bytes;
}

/// HMAC-SHA-512 of the parts, each after its length, as two independent halves.
EntryKey derive(const Key& key, std::initializer_list<std::span<const std::byte>> parts) {
  std::string message;
  for (const std::span<const std::byte> part : parts) {
    message += fmt::format("{}:", part.size());
    message.append(reinterpret_cast<const char*>(part.data()), part.size());
  }
  std::array<unsigned char, 2 * sizeof(Key)> digest{};
  check(HMAC(EVP_sha512(), key.data(), static_cast<int>(key.size()),
             data_of(std::as_bytes(std::span(message))), message.size(), digest.data(),
             nullptr) != nullptr);
  EntryKey halves;
  std::ranges::copy(std::span(digest).first<sizeof(Key)>(), halves.cipher.begin());
  std::ranges::copy(std::span(digest).last<sizeof(Key)>(), halves.fingerprint.begin());
  return halves;
}

template <typename Value>
std::span<const std::byte> bytes_of(const Value& value) {
  return std::as_bytes(std::span(&value, 1));
}

}  // namespace

Key read_or_create_secret(const std::filesystem::path& path) {
  create_folders(path.parent_path());
  constexpr mode_t owner_only = S_IRUSR | S_IWUSR;
  const Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, owner_only));
  // The lock makes servers that start together agree.
  if (file.get() < 0 || fchmod(file.get(), owner_only) != 0 || flock(file.get(), LOCK_EX) != 0) {
    throw_write_error(path, errno);
  }
  Key secret{};
  if (pread(file.get(), secret.data(), secret.size(), 0) != std::ssize(secret)) {
    secret = random_bytes<Key>();
    write_all(file, path, bytes_of(secret));
    if (fsync(file.get()) != 0) {
      throw_write_error(path, errno);
    }
  }
  return secret;
}

Key digest_of(std::initializer_list<std::string_view> parts) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free);
  check(context && EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr) == 1);
  for (const std::string_view part : parts) {
    const std::uint64_t length = part.size();
    check(EVP_DigestUpdate(context.get(), &length, sizeof(length)) == 1 &&
          EVP_DigestUpdate(context.get(), part.data(), part.size()) == 1);
  }
  Key digest{};
  check(EVP_DigestFinal_ex(context.get(), digest.data(), nullptr) == 1);
  return digest;
}

ScopeKeys derive_scope_keys(const Key& secret, std::uint64_t model, const CacheScope& scope) {
  const Key root = scope.adapters.empty()
                       ? secret
                       : derive(secret, {std::as_bytes(std::span(scope.adapters))}).fingerprint;
  const Key shared = derive(root, {bytes_of(model)}).cipher;
  if (scope.shared) {
    return {.own = shared, .shared = shared};
  }
  return {.own = derive(root, {bytes_of(model), std::as_bytes(std::span(scope.api_key)),
                               std::as_bytes(std::span(scope.salt))})
                     .cipher,
          .shared = shared};
}

EntryKey derive_entry_key(const Key& scope, const EntryKey& parent, int end,
                          std::span<const Token> tokens) {
  return derive(scope, {bytes_of(parent.cipher), bytes_of(end), std::as_bytes(tokens)});
}

Nonce random_nonce() {
  return random_bytes<Nonce>();
}

Cipher::Cipher(Direction direction, const Key& key, const Nonce& nonce,
               std::span<const std::byte> header)
    : context_(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free) {
  int length = 0;
  check(context_ &&
        EVP_CipherInit_ex(context_.get(), EVP_aes_256_gcm(), nullptr, key.data(), nonce.data(),
                          direction == Direction::encrypt ? 1 : 0) == 1 &&
        EVP_CipherUpdate(context_.get(), nullptr, &length, data_of(header),
                         static_cast<int>(header.size())) == 1);
}

void Cipher::apply(std::span<const std::byte> input, std::span<std::byte> output) {
  int length = 0;
  check(EVP_CipherUpdate(context_.get(), reinterpret_cast<unsigned char*>(output.data()), &length,
                         data_of(input), static_cast<int>(input.size())) == 1);
}

Tag Cipher::tag() {
  Tag result{};
  int length = 0;
  check(EVP_CipherFinal_ex(context_.get(), result.data(), &length) == 1 &&
        EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_GET_TAG, sizeof result, result.data()) ==
            1);
  return result;
}

bool Cipher::matches(Tag tag) {
  int length = 0;
  check(EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_SET_TAG, sizeof tag, tag.data()) == 1);
  return EVP_CipherFinal_ex(context_.get(), tag.data(), &length) == 1;
}

}  // namespace kamerton
