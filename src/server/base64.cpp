#include "server/base64.h"

#include <openssl/evp.h>

#include <algorithm>
#include <limits>

namespace kamerton::server {
namespace {

/// Takes only the standard alphabet, padded and on one line.
std::optional<std::string> decode_plain_base64(std::string_view text) {
  const std::size_t padding = text.size() - std::min(text.find('='), text.size());
  if (text.size() % 4 != 0 || text.size() > std::numeric_limits<int>::max() ||
      !text.ends_with(std::string_view("==").substr(0, padding)) || padding > 2) {
    return std::nullopt;
  }
  std::string bytes(text.size() / 4 * 3, '\0');
  const int size = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                                   reinterpret_cast<const unsigned char*>(text.data()),
                                   static_cast<int>(text.size()));
  if (size != std::ssize(bytes)) {
    return std::nullopt;
  }
  bytes.resize(bytes.size() - padding);
  return bytes;
}

}  // namespace

std::string to_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(bytes.data()),
                  static_cast<int>(bytes.size()));
  return text;
}

std::optional<std::string> decode_base64(std::string_view text) {
  if (std::optional<std::string> bytes = decode_plain_base64(text)) {
    return bytes;
  }
  std::string plain(text);
  std::erase_if(plain, [](char letter) { return letter == '\n' || letter == '\r'; });
  std::ranges::replace(plain, '-', '+');
  std::ranges::replace(plain, '_', '/');
  plain.append((4 - plain.size() % 4) % 4, '=');
  return decode_plain_base64(plain);
}

std::optional<std::string> decode_data(std::string_view text) {
  if (!text.starts_with("data:")) {
    return decode_base64(text);
  }
  const std::size_t comma = text.find(',');
  if (comma == std::string_view::npos || !text.substr(0, comma).ends_with(";base64")) {
    return std::nullopt;
  }
  return decode_base64(text.substr(comma + 1));
}

}  // namespace kamerton::server
