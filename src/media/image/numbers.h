#pragma once

#include <cstdint>
#include <string_view>

namespace kamerton::image {

/// The unsigned number that up to four bytes hold.
constexpr std::uint32_t to_number(std::string_view bytes, bool big_endian) {
  std::uint32_t number = 0;
  for (std::size_t index = 0; index < bytes.size(); ++index) {
    const char byte = bytes[big_endian ? index : bytes.size() - 1 - index];
    number = (number << 8) | static_cast<unsigned char>(byte);
  }
  return number;
}

}  // namespace kamerton::image
