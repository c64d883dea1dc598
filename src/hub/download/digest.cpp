#include "hub/download/digest.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/log.h"
#include "base/storage.h"
#include "formats/diagnosis.h"

namespace kamerton::hub {

Digest::Digest(Kind kind) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  const EVP_MD* algorithm = kind == Kind::sha1 ? EVP_sha1() : EVP_sha256();
  if (!context_ || EVP_DigestInit_ex(context_.get(), algorithm, nullptr) != 1) {
    throw UnsupportedError("OpenSSL offers no {}; check its configuration", EVP_MD_name(algorithm));
  }
}

void Digest::add(std::string_view bytes) {
  EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
}

std::string Digest::finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
  unsigned length = 0;
  EVP_DigestFinal_ex(context_.get(), bytes.data(), &length);
  std::string digits;
  for (unsigned index = 0; index < length; ++index) {
    digits += fmt::format("{:02x}", bytes[index]);
  }
  return digits;
}

Digest start_digest(const RepositoryFile& file) {
  if (file.hash.size() == sha256_digits) {
    return Digest(Digest::Kind::sha256);
  }
  // Git hashes a header before the contents.
  Digest digest(Digest::Kind::sha1);
  digest.add(fmt::format("blob {}{}", file.size, '\0'));
  return digest;
}

std::string hash_file(const std::filesystem::path& path, Digest digest) {
  constexpr std::size_t part_bytes = std::size_t{16} << 20U;
  constexpr std::size_t noticeable_bytes = std::size_t{1} << 30U;
  const auto file = Storage::map(path);
  if (file->bytes().size() > noticeable_bytes) {
    log::info("hashing {}", path.string());
  }
  for (auto rest = file->bytes(); !rest.empty();) {
    const auto part = rest.first(std::min(rest.size(), part_bytes));
    digest.add(as_text(part));
    file->release(part);
    rest = rest.subspan(part.size());
  }
  return digest.finish();
}

}  // namespace kamerton::hub
