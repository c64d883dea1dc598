#include "hub/download/digest.h"

#include <openssl/evp.h>

#include <array>

#include "base/error.h"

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

}  // namespace kamerton::hub
